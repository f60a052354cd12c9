//! Whisper: from speech to text.

#[cfg(feature = "pretrained")]
mod audio;
mod mel;
mod prompts;
mod transcript;
#[cfg(feature = "pretrained")]
mod wav;

#[cfg(feature = "pretrained")]
pub use audio::read_wav;
use prompts::Prompts;

use super::dims::{Bands, Batch, Frames, HiddenSize, Vocab};
use super::encoder::TextBatch;
use super::fields::Fields;
use super::language::check_length;
use super::loading::{build, fill};
use super::settings::{self, Keys, architectures, generation};
use super::transformer::{self, Activation, AttentionNames, Block, Memory, Names, Norm, Style};
use super::{Logits, ModelFiles, Seq, Tokens, limits, seq2seq, tied};
use crate::AttentionOptions;
use crate::TensorOf;
use crate::network::Config;
use crate::nn::{Convolution, SameConv1d};
use crate::prelude::*;

dim!(Places);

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

const ENCODER: Names = Names {
    attention: AttentionNames {
        query_key_value: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        out: "self_attn.out_proj",
        norm: "self_attn_layer_norm",
    },
    cross_attention: None,
    gate: None,
    up: "fc1",
    down: "fc2",
    mlp_norm: "final_layer_norm",
};
const DECODER: Names = Names {
    cross_attention: Some(AttentionNames {
        query_key_value: ["encoder_attn.q_proj", "encoder_attn.k_proj", "encoder_attn.v_proj"],
        out: "encoder_attn.out_proj",
        norm: "encoder_attn_layer_norm",
    }),
    ..ENCODER
};

#[derive(Module, Clone, Debug)]
struct Stack {
    embed_positions: LearnedPositions<Places, HiddenSize>,
    layers: Vec<Block>,
    layer_norm: Norm,
    places: Size<Places>,
}

impl Stack {
    /// `side` is `encoder` or `decoder`.
    fn new(config: &Config, side: &str, names: &'static Names, places: &str, rng: &mut Rng) -> Result<Self> {
        let style = Style {
            activation: Activation::of(config, "activation_function")?,
            eps: 1e-5,
            is_norm_first: true,
            query_key_value_biases: [true, false, true],
            ..Style::of(
                config,
                names,
                ["d_model", &format!("{side}_attention_heads"), &format!("{side}_ffn_dim")],
            )?
        };
        let places = Places::size(config.number(places, None, 8..=limits::HEAD_WIDTH)?);
        Ok(Self {
            embed_positions: LearnedPositions::new_sized(places, style.width, rng),
            layers: style.blocks(config.number(&format!("{side}_layers"), None, 1..=limits::LAYERS)?, rng),
            layer_norm: style.norm(),
            places,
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
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &["whisper"])?;
        let config = &architectures::WHISPER.apply(config)?;
        let width = config.size("d_model", limits::WIDTH)?;
        let bands = config.size_or("num_mel_bins", 80, limits::KERNEL)?;
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let tokens = Embedding::new_sized(vocabulary, width, rng);
        let mut encoder = Stack::new(config, "encoder", &ENCODER, "max_source_positions", rng)?;
        // They are sines, and are never trained.
        encoder.embed_positions.set_frozen(true);
        Ok(Self {
            first: Convolution::new_sized(bands, width, sizes![3], Size::fixed(), rng),
            halving: Convolution::new_sized(width, width, sizes![3], Size::fixed(), rng),
            encoder,
            decoder: Stack::new(config, "decoder", &DECODER, "max_target_positions", rng)?,
            proj_out: match config.or("tie_word_embeddings", true)? {
                true => tokens.tied_head(),
                false => transformer::dense(width, vocabulary, false, rng),
            },
            tokens,
            bands,
            prompts: Prompts::of(config, config)?,
        })
    }

    /// The model in `files`, with the languages and the suppressed tokens of their `generation_config.json`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), if the files cannot be read or the weights do not fit, or if they ask for another
    /// spectrogram or another decoding than the greedy one.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut model = build(files, Self::new)?;
        let config = architectures::WHISPER.apply(files.config())?;
        let decoding =
            files.first_of(&[generation::FILE])?.map_or_else(|| Ok(config.clone()), Config::open)?;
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
        2 * self.encoder.places.get() * mel::HOP
    }

    /// What it takes for some clips of samples from -1 to 1, each filled up with silence to 30 seconds.
    ///
    /// # Errors
    /// If one is longer than that.
    pub fn log_mel(&self, clips: &[&[f32]]) -> Result<Spectrograms> {
        if let Some(clip) = clips.iter().find(|clip| clip.len() > self.window()) {
            return Err(Error::custom(format_args!(
                "a clip has {} samples, and the model hears {}",
                clip.len(),
                self.window()
            )));
        }
        mel::log_mel(clips, self.window() / mel::HOP, self.bands.get())
    }

    fn remember(&self, spectrograms: &Spectrograms) -> Vec<Memory> {
        let x = self.halving.forward(&self.first.forward(spectrograms).gelu()).gelu().transpose::<1, 2>();
        let x = x.rename::<1, Seq>();
        let all = AttentionOptions::new().into_dyn();
        let encoded =
            transformer::encode(&self.encoder.layers, self.encoder.embed_positions.forward(&x), &all);
        transformer::remember(&self.decoder.layers, &self.encoder.layer_norm.forward(&encoded), &all)
    }

    fn scores(&self, tokens: &Tokens, memories: &[Memory], caches: &mut [KvCache]) -> Logits {
        let start = caches.first().map_or_else(Tensor::zeros, KvCache::position);
        let x = self.decoder.embed_positions.forward_at(&self.tokens.forward(tokens), &start);
        let x = transformer::decode(
            &self.decoder.layers,
            x,
            &AttentionOptions::new().causal().into_dyn(),
            memories,
            caches,
        );
        self.proj_out.forward(&self.decoder.layer_norm.forward(&x))
    }

    /// The scores after each of the decoder's `tokens`, which begin with its start token.
    pub fn forward(
        &self,
        spectrograms: &impl TensorOf<shape![Batch, Bands, Frames]>,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Logits {
        self.scores(tokens.tensor(), &self.remember(spectrograms.tensor()), &mut [])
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
            return Err(Error::custom("the model knows several languages, so its targets need one"));
        }
        let prompt = prompts.prompt(language);
        let target = |text: &[u32]| {
            check_length(prompt.len() + text.len(), 1, self.decoder.places.get(), 0)?;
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
