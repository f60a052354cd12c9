//! Whisper: from speech to text.

#[cfg(feature = "audio")]
mod audio;
#[cfg(feature = "audio")]
mod compressed;
mod mel;
mod prompts;
mod timestamps;
mod transcript;
#[cfg(feature = "audio")]
mod wav;

#[cfg(feature = "audio")]
pub use audio::{audio_from_bytes, read_audio, read_audio as read_wav};
use prompts::Prompts;
pub use timestamps::Segment;

use super::dims::{Bands, Batch, Frames, HiddenSize, Vocab};
use super::encoder::TextBatch;
use super::fields::Fields;
use super::language::check_length;
use super::loading::{build, fill};
use super::seq2seq::{self, Conditioned, Seq2Seq};
use super::settings::{self, Keys, architectures, generation};
use super::transformer::{self, Block, BlockConfig, BlockFields, Memory, Rates, States, dropout_rate};
use super::{LanguageModel, Logits, ModelFiles, Seq, Tokens, limits, tied};
use crate::TensorOf;
use crate::io::Config;
use crate::nn::{AttentionNames, BlockNames, Cache, Convolution, MlpNames, Norm, Positions, SameConv1d};
use crate::prelude::*;

dim!(MaxPositions);

/// The samples of a second that Whisper takes.
pub const SAMPLE_RATE: u32 = 16_000;

/// Log-mel spectrograms, from [`Whisper::log_mel`].
pub type Spectrograms = Tensor<shape![Batch, Bands, Frames]>;

/// The one spectrogram that [`mel`] makes.
const FEATURE_EXTRACTOR: Keys = Keys {
    only: r#"{"sampling_rate": [16000], "n_fft": [400], "hop_length": [160], "padding_value": [0],
        "padding_side": ["right"], "dither": [0], "feature_extractor_type": ["WhisperFeatureExtractor"]}"#,
    ..Keys::NONE
};

const NAMES: BlockNames = BlockNames {
    attn: "self_attn",
    attn_parts: AttentionNames { out: "out_proj", ..AttentionNames::LLAMA },
    attn_norm: "self_attn_layer_norm",
    cross_attn: "encoder_attn",
    cross_attn_norm: "encoder_attn_layer_norm",
    mlp: "",
    mlp_parts: MlpNames { up: "fc1", down: "fc2", ..MlpNames::DEFAULT },
    mlp_norm: "final_layer_norm",
    lists_norms_first: false,
    ..BlockNames::DEFAULT
};

#[derive(Module, Clone, Debug)]
struct Stack {
    embed_positions: LearnedPositions<MaxPositions, HiddenSize>,
    layers: Vec<Block>,
    layer_norm: Norm<HiddenSize>,
    /// On what the first block is given.
    dropout: Dropout,
    max_positions: Size<MaxPositions>,
}

impl Stack {
    /// `side` is `encoder` or `decoder`.
    fn new(config: &Config, side: &str, max_positions: &str, rng: &mut Rng) -> Result<Self> {
        let fields = BlockFields {
            hidden_size: "d_model",
            heads: &format!("{side}_attention_heads"),
            intermediate_size: &format!("{side}_ffn_dim"),
            activation: "activation_function",
        };
        let mut block = BlockConfig::read(config, NAMES, fields)?;
        block.norm = LayerNorm::new_sized(block.hidden_size).into();
        block.is_pre_norm = true;
        block.attention = block.attention.biases([true, false, true], true);
        if side == "decoder" {
            block.cross_attention = Some(block.attention);
            block.attention = block.attention.causal();
        }
        block.dropout = Rates {
            attention: dropout_rate(config, "attention_dropout", 0.0)?,
            activation: dropout_rate(config, "activation_dropout", 0.0)?,
            residual: dropout_rate(config, "dropout", 0.0)?,
            ..Rates::default()
        };
        let max_positions =
            MaxPositions::size(config.number(max_positions, None, 8..=limits::LEARNED_POSITIONS)?);
        Ok(Self {
            dropout: Dropout::new(block.dropout.residual, &mut transformer::dropout_seeds(rng)),
            embed_positions: LearnedPositions::new_sized(max_positions, block.hidden_size, rng),
            layers: block.build(config.number(&format!("{side}_layers"), None, 1..=limits::LAYERS)?, rng),
            layer_norm: block.norm,
            max_positions,
        })
    }
}

/// Whisper of any size. Its parameters have the names that they have in the files.
#[derive(Module, Clone, Debug)]
pub struct Whisper {
    #[module(rename = "model.encoder.conv1")]
    first: SameConv1d<Bands, HiddenSize>,
    #[module(rename = "model.encoder.conv2")]
    halving: Convolution<HiddenSize, HiddenSize, shape![3], Window<2, 1>>,
    #[module(rename = "model.encoder")]
    encoder: Stack,
    #[module(rename = "model.decoder.embed_tokens")]
    tokens: Embedding<Vocab, HiddenSize>,
    #[module(rename = "model.decoder")]
    decoder: Stack,
    proj_out: Dense<HiddenSize, Vocab>,
    bands: Size<Bands>,
    #[module(skip)]
    prompts: Prompts,
}

impl Whisper {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &["whisper"])?;
        let config = &architectures::WHISPER.apply(config)?;
        let hidden_size = config.size("d_model", limits::HIDDEN_SIZE)?;
        let bands = config.size_or("num_mel_bins", 80, limits::KERNEL)?;
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let tokens = Embedding::new_sized(vocabulary, hidden_size, rng);
        let mut encoder = Stack::new(config, "encoder", "max_source_positions", rng)?;
        // They are sines, and are never trained.
        encoder.embed_positions.set_frozen(true);
        Ok(transformer::evaluating(Self {
            first: Convolution::new_sized(bands, hidden_size, sizes![3], Size::fixed(), rng),
            halving: Convolution::new_sized(hidden_size, hidden_size, sizes![3], Size::fixed(), rng),
            encoder,
            decoder: Stack::new(config, "decoder", "max_target_positions", rng)?,
            proj_out: if config.or("tie_word_embeddings", true)? {
                tokens.tied_head()
            } else {
                Dense::new_sized(hidden_size, vocabulary, rng).without_bias()
            },
            tokens,
            bands,
            prompts: Prompts::of(config, config)?,
        }))
    }

    /// The model in `files`, with the languages and the suppressed tokens of their `generation_config.json`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), if the files cannot be read or the weights do not fit, or if they ask for another
    /// spectrogram or another decoding than the greedy one.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut model = build(files, Self::new)?;
        let config = architectures::WHISPER.apply(files.config())?;
        let decoding = files.optional_config(generation::FILE)?.unwrap_or_else(|| config.clone());
        generation::check_for_whisper(&decoding)?;
        model.prompts = Prompts::of(&decoding, &config)?;
        if let Some(extractor) = settings::preprocessor(files, "feature_extractor")? {
            FEATURE_EXTRACTOR.check(&extractor)?;
        }
        let mut weights = tied::with_prefix(&files.weights()?, "model.", &["encoder.", "decoder."])?;
        if config.or("tie_word_embeddings", true)? {
            let names = ["model.decoder.embed_tokens.weight", "proj_out.weight"];
            weights = tied::untie_if_different(&mut model.proj_out, weights, names)?;
        }
        model.set_precision(precision)?;
        fill(model, files, precision, |_| Ok(weights))
    }

    /// The samples that it hears at once, which are 30 seconds.
    fn window(&self) -> usize {
        2 * self.encoder.max_positions.get() * mel::HOP
    }

    /// What it takes for some clips of samples from -1 to 1, each filled up with silence to 30 seconds.
    ///
    /// # Errors
    /// If one is longer than that.
    pub fn log_mel(&self, clips: &[&[f32]]) -> Result<Spectrograms> {
        if let Some(clip) = clips.iter().find(|clip| clip.len() > self.window()) {
            return Err(Error::invalid_input(format_args!(
                "a clip has {} samples, and the model hears {}",
                clip.len(),
                self.window()
            )));
        }
        mel::log_mel(clips, self.window() / mel::HOP, self.bands.get())
    }

    /// The encoder's hidden states, after its final norm: one for every two frames.
    pub fn encoder_states(
        &self,
        spectrograms: &impl TensorOf<shape![Batch, Bands, Frames]>,
    ) -> Tensor<shape![Batch, Seq, HiddenSize]> {
        let Stack { embed_positions, layers, layer_norm, dropout, .. } = &self.encoder;
        let x = self.halving.forward(&self.first.forward(spectrograms.tensor()).gelu()).gelu();
        let x = dropout.forward(&embed_positions.forward(&x.transpose::<1, 2>().rename::<1, Seq>()));
        layer_norm.forward(&transformer::encode(layers, x, &AttentionOptions::new().into_dyn()))
    }

    /// The decoder's hidden states, after its final norm, for `tokens` that begin with its start token.
    pub fn decoder_states(
        &self,
        spectrograms: &impl TensorOf<shape![Batch, Bands, Frames]>,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Tensor<shape![Batch, Seq, HiddenSize]> {
        let positions = Positions::new(tokens.tensor().size::<1>().get());
        self.decode(&self.remember(spectrograms.tensor()), tokens.tensor(), &positions, &mut Cache::none())
    }

    fn remember(&self, spectrograms: &Spectrograms) -> Vec<Memory> {
        let encoded = self.encoder_states(spectrograms);
        transformer::remember(&self.decoder.layers, &encoded, &AttentionOptions::new().into_dyn())
    }

    /// Its decoder as a language model that attends to `spectrograms`, for a [`Generation`](super::Generation) or a search of
    /// your own. There is one sequence for each spectrogram, or several in a row, such as beams.
    ///
    /// # Errors
    /// If the encoder fails.
    pub fn decoder_for<X>(&self, spectrograms: &X) -> Result<impl LanguageModel + use<'_, X>>
    where
        X: TensorOf<shape![Batch, Bands, Frames]>,
    {
        Conditioned::new(self, self.remember(spectrograms.tensor()))
    }

    /// The logits after each of the decoder's `tokens`, which begin with its start token.
    pub fn forward(
        &self,
        spectrograms: &impl TensorOf<shape![Batch, Bands, Frames]>,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Logits {
        self.logits(&self.decoder_states(spectrograms, tokens))
    }

    /// What [`loss`](Self::loss) takes for the tokens of some texts alone, as `Tokenizer::encode` gives them. As in
    /// transformers, that is all that follows the start token: the language, the task, the text and its end.
    ///
    /// # Errors
    /// If the model needs a `language` that it is not given or does not know, or a text is too long.
    pub fn targets(&self, texts: &[impl AsRef<[u32]>], language: Option<&str>) -> Result<TextBatch> {
        let prompts = &self.prompts;
        let language = prompts.language(language)?;
        if language.is_none() && !prompts.languages.is_empty() {
            return Err(Error::invalid_input("the model knows several languages, so its targets need one"));
        }
        let prompt = prompts.prompt(language);
        let target = |text: &[u32]| {
            check_length(prompt.len() + text.len(), 1, self.decoder.max_positions.get(), 0)?;
            Ok([&prompt[1..], text, &[prompts.end]].concat())
        };
        let targets = texts.iter().map(|text| target(text.as_ref())).collect::<Result<Vec<_>>>()?;
        TextBatch::from_tokens(&targets, prompts.end)
    }

    /// The mean cross-entropy of the tokens of [`targets`](Self::targets), without their padding.
    pub fn loss(
        &self,
        spectrograms: &impl TensorOf<shape![Batch, Bands, Frames]>,
        targets: &TextBatch,
    ) -> Tensor<()> {
        seq2seq::loss(targets, self.prompts.start, |tokens| self.forward(spectrograms, tokens))
    }
}

impl Seq2Seq for Whisper {
    fn decode(
        &self,
        memories: &[Memory],
        tokens: &Tokens,
        positions: &Positions,
        cache: &mut Cache,
    ) -> States {
        let Stack { embed_positions, layers, layer_norm, dropout, .. } = &self.decoder;
        let x = dropout.forward(&embed_positions.forward_each(&self.tokens.forward(tokens), positions));
        layer_norm.forward(&transformer::decode(
            layers,
            x,
            &AttentionOptions::new().into_dyn(),
            memories,
            cache,
        ))
    }

    fn logits(&self, states: &States) -> Logits {
        self.proj_out.forward(states)
    }

    fn decoder_context(&self) -> usize {
        self.decoder.max_positions.get()
    }

    fn vocabulary(&self) -> usize {
        self.tokens.weight.tensor().size::<0>().get()
    }
}
