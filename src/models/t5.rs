//! T5 and Flan-T5: from a text to a text.

use super::dims::{Batch, HiddenSize, Seq, Vocab};
use super::encoder::TextBatch;
use super::encoder::relative::RelativeBiases;
use super::fields::Fields;
use super::language::check_length;
use super::loading::load;
use super::seq2seq::{self, Conditioned, Seq2Seq};
use super::session::Request;
use super::settings::{architectures, generation};
use super::transformer::{self, Block, BlockConfig, Memory, Rates, States};
use super::{Generation, LanguageModel, Logits, ModelFiles, Tokens, limits};
use crate::TensorOf;
use crate::io::Config;
use crate::nn::{
    Activation, AttentionConfig, AttentionNames, BlockNames, Cache, MlpConfig, MlpNames, Norm, Positions,
};
use crate::prelude::*;

/// It has no limit of its own, but its biases take memory in the square of the length.
const MAX_TOKENS: usize = 4096;

const EMBEDDINGS: [&str; 3] = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"];
const HEAD: &str = "lm_head.weight";

const ENCODER: BlockNames = BlockNames {
    attn: "layer.0.SelfAttention",
    attn_parts: AttentionNames { query: "q", key: "k", value: "v", out: "o", ..AttentionNames::DEFAULT },
    attn_norm: "layer.0.layer_norm",
    mlp: "layer.1.DenseReluDense",
    mlp_parts: MlpNames { up: "wi", down: "wo", ..MlpNames::DEFAULT },
    mlp_norm: "layer.1.layer_norm",
    lists_norms_first: false,
    ..BlockNames::DEFAULT
};
const DECODER: BlockNames = BlockNames {
    cross_attn: "layer.1.EncDecAttention",
    cross_attn_norm: "layer.1.layer_norm",
    mlp: "layer.2.DenseReluDense",
    mlp_norm: "layer.2.layer_norm",
    ..ENCODER
};
const GATED_MLP: MlpNames = MlpNames { gate: "wi_0", up: "wi_1", ..ENCODER.mlp_parts };

/// The encoder or the decoder.
#[derive(Module, Clone, Debug)]
struct Stack {
    #[module(rename = "block")]
    blocks: Vec<Block>,
    #[module(rename = "block.0.layer.0.SelfAttention.relative_attention_bias")]
    biases: RelativeBiases,
    final_layer_norm: Norm<HiddenSize>,
    /// On what goes in, and on what comes out.
    dropout: Dropout,
}

impl Stack {
    fn new(
        config: &Config,
        block: &BlockConfig,
        heads: usize,
        layers: usize,
        rng: &mut Rng,
        seeds: &mut Rng,
    ) -> Result<Self> {
        let count = config.number("relative_attention_num_buckets", Some(32), 4..=limits::KERNEL)?;
        let furthest = config.number(
            "relative_attention_max_distance",
            Some(128),
            count / 2 + 1..=limits::RELATIVE_DISTANCE,
        )?;
        let is_decoder = block.cross_attention.is_some();
        Ok(Self {
            blocks: block.build(layers, rng),
            biases: RelativeBiases::new(heads, count, furthest, is_decoder, rng),
            final_layer_norm: block.norm.clone(),
            dropout: Dropout::new(block.dropout.residual, seeds),
        })
    }

    /// The hidden states, from what the last block gives.
    fn finish(&self, x: &States) -> States {
        self.dropout.forward(&self.final_layer_norm.forward(x))
    }
}

/// Whether the MLP has a gate, and its activation. Both follow from `feed_forward_proj`, unless they have keys of their own.
fn mlp(config: &Config) -> Result<(bool, Activation)> {
    let kind = config.or("feed_forward_proj", "relu".to_owned())?;
    let is_gated = config.or("is_gated_act", kind.starts_with("gated-"))?;
    if config.optional::<String>("dense_act_fn")?.is_some() {
        return Ok((is_gated, transformer::activation(config, "dense_act_fn")?));
    }
    let name = if kind == "gated-gelu" { "gelu_new" } else { kind.trim_start_matches("gated-") };
    Ok((is_gated, Activation::from_name(name).ok_or_else(|| config.not_implemented("feed_forward_proj"))?))
}

/// A file may hold the embedding under any of its names, or under several. Some have biases that are never used.
fn as_ours(file: &TensorFile) -> Result<TensorFile> {
    let copies: Vec<_> = EMBEDDINGS.iter().filter_map(|name| file.entry(name)).collect();
    let embedding = copies.first().map_or(HEAD, |first| first.name());
    for copy in copies.iter().skip(1) {
        if copies[0].differs_from(copy)? {
            return Err(copy.error(format_args!("differs from `{embedding}`, but the model ties the two")));
        }
    }
    file.renamed(|name| match name {
        _ if name == embedding => Some(EMBEDDINGS[0].to_owned()),
        _ if EMBEDDINGS.contains(&name) || name.contains("EncDecAttention.relative") => None,
        _ => Some(name.to_owned()),
    })
}

/// T5, with an MLP of either version. Its parameters have the names that they have in the files.
#[derive(Module, Clone, Debug)]
pub struct T5 {
    shared: Embedding<Vocab, HiddenSize>,
    encoder: Stack,
    decoder: Stack,
    lm_head: Dense<HiddenSize, Vocab>,
    /// Of what the head is given.
    #[module(skip)]
    scale: f32,
    /// What the decoder's tokens begin with in the loss, and when it generates.
    #[module(skip)]
    start: u32,
    #[module(skip)]
    generation_start: u32,
    #[module(skip)]
    end: u32,
}

impl T5 {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        Self::with_head(config, config.or("tie_word_embeddings", true)?, rng)
    }

    fn with_head(config: &Config, is_tied: bool, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &["t5"])?;
        let config = &architectures::T5.apply(config)?;
        let (is_gated, activation) = mlp(config)?;
        let hidden_size = config.size("d_model", limits::HIDDEN_SIZE)?;
        let heads = config.number("num_heads", None, 1..=limits::HEADS)?;
        // T5 does not scale its scores.
        let attention =
            AttentionConfig::new(heads, config.size("d_kv", limits::HEAD_DIM)?).without_bias().scale(1.0);
        let mlp = MlpConfig::new(config.number("d_ff", None, 1..=limits::INTERMEDIATE_SIZE)?, activation)
            .without_bias();
        let (mlp, mlp_parts) = if is_gated { (mlp.gated(), GATED_MLP) } else { (mlp, ENCODER.mlp_parts) };
        let rate = transformer::dropout_rate(config, "dropout_rate", 0.1)?;
        let encoder = BlockConfig {
            names: BlockNames { mlp_parts, ..ENCODER },
            hidden_size,
            norm: RmsNorm::new_sized(hidden_size).eps(config.eps("layer_norm_epsilon", 1e-6)?).into(),
            is_pre_norm: true,
            attention,
            cross_attention: None,
            mlp,
            dropout: Rates { attention: rate, activation: rate, residual: rate, ..Rates::default() },
        };
        let decoder = BlockConfig {
            names: BlockNames { mlp_parts, ..DECODER },
            attention: attention.causal(),
            cross_attention: Some(attention),
            ..encoder.clone()
        };
        let layers = config.number("num_layers", None, 1..=limits::LAYERS)?;
        let decoder_layers = config.number("num_decoder_layers", Some(layers), 1..=limits::LAYERS)?;
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let seeds = &mut transformer::dropout_seeds(rng);
        let shared = Embedding::new_sized(vocabulary, hidden_size, rng);
        let is_scaled = config.or("scale_decoder_outputs", config.or("tie_word_embeddings", true)?)?;
        Ok(transformer::evaluating(Self {
            encoder: Stack::new(config, &encoder, heads, layers, rng, seeds)?,
            decoder: Stack::new(config, &decoder, heads, decoder_layers, rng, seeds)?,
            lm_head: if is_tied {
                shared.tied_head()
            } else {
                Dense::new_sized(hidden_size, vocabulary, rng).without_bias()
            },
            scale: if is_scaled { (hidden_size.get() as f32).sqrt().recip() } else { 1.0 },
            start: config.or("decoder_start_token_id", 0)?,
            generation_start: config.or("decoder_start_token_id", 0)?,
            end: generation::end_token(config, 1)?,
            shared,
        }))
    }

    /// The model in `files`, with the start and the end token of their `generation_config.json`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        files.config().kind("model_type", &["t5"])?;
        let weights = as_ours(&files.weights()?)?;
        // Version 5 of transformers calls every head tied, so the file decides.
        let is_tied = weights.entry(HEAD).is_none();
        let mut model =
            load(files, precision, |config, rng| Self::with_head(config, is_tied, rng), |_| Ok(weights))?;
        if let Some(config) = files.optional_config(generation::FILE)? {
            model.generation_start = config.or("decoder_start_token_id", model.start)?;
            model.end = generation::end_token(&config, model.end)?;
        }
        Ok(model)
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        MAX_TOKENS
    }

    /// The token that the decoder begins with when it generates.
    pub fn start_token(&self) -> u32 {
        self.generation_start
    }

    /// The token that ends an answer.
    pub fn end_token(&self) -> u32 {
        self.end
    }

    /// The encoder's hidden states, after its final norm. What it gives for the padding means nothing.
    pub fn encoder_states(&self, sources: &TextBatch) -> Tensor<shape![Batch, Seq, HiddenSize]> {
        let len = sources.tokens.size::<1>();
        let options =
            self.encoder.biases.add_to(sources.self_attention(), &Positions::new(len.get()), len, len.get());
        let x = self.encoder.dropout.forward(&self.shared.forward(&sources.tokens));
        self.encoder.finish(&transformer::encode(&self.encoder.blocks, x, &options))
    }

    /// The decoder's hidden states, after its final norm, for `tokens` that begin with its start token.
    pub fn decoder_states(
        &self,
        sources: &TextBatch,
        tokens: &impl TensorOf<shape![Batch, Seq], u32>,
    ) -> Tensor<shape![Batch, Seq, HiddenSize]> {
        let tokens = tokens.tensor();
        self.decode(
            &self.remember(sources),
            tokens,
            &Positions::new(tokens.size::<1>().get()),
            &mut Cache::none(),
        )
    }

    fn remember(&self, sources: &TextBatch) -> Vec<Memory> {
        transformer::remember(&self.decoder.blocks, &self.encoder_states(sources), &sources.cross_attention())
    }

    /// Its decoder as a language model that attends to `sources`, for a [`Generation`] or a search of your own. Its sequences
    /// begin with the [`start_token`](Self::start_token). There is one for each source, or several in a row, such as beams.
    ///
    /// # Errors
    /// If the encoder fails, as for an unknown token.
    pub fn decoder_for(&self, sources: &TextBatch) -> Result<impl LanguageModel + use<'_>> {
        Conditioned::new(self, self.remember(sources))
    }

    /// The logits after each of the decoder's `tokens`, which begin with its start token.
    pub fn forward(&self, sources: &TextBatch, tokens: &impl TensorOf<shape![Batch, Seq], u32>) -> Logits {
        self.logits(&self.decoder_states(sources, tokens))
    }

    /// The mean cross-entropy of the targets' tokens, without their padding.
    pub fn loss(&self, sources: &TextBatch, targets: &TextBatch) -> Tensor<()> {
        seq2seq::loss(targets, self.start, |tokens| self.forward(sources, tokens))
    }

    /// What it answers to the tokens of one text, up to its end token or 4095 tokens. The keys and values of the text are computed once.
    ///
    /// # Errors
    /// If the text has no tokens or more than 4096, one is unknown, or a setting is out of range.
    pub fn generate(&self, source: &[u32], request: Request) -> Result<Vec<u32>> {
        check_length(source.len(), 1, MAX_TOKENS, 0)?;
        let decoder = self.decoder_for(&TextBatch::from_tokens(&[source], 0)?)?;
        let ends = [request.end_tokens(), &[self.end]].concat();
        Generation::for_request(&decoder, &[self.generation_start], request.stop_at(ends))?.collect()
    }
}

impl Seq2Seq for T5 {
    fn decode(
        &self,
        memories: &[Memory],
        tokens: &Tokens,
        positions: &Positions,
        cache: &mut Cache,
    ) -> States {
        let len = tokens.size::<1>();
        let keys = cache.layer(0).map_or(len.get(), |cache| cache.capacity());
        let options = self.decoder.biases.add_to(AttentionOptions::new().into_dyn(), positions, len, keys);
        let x = self.decoder.dropout.forward(&self.shared.forward(tokens));
        self.decoder.finish(&transformer::decode(&self.decoder.blocks, x, &options, memories, cache))
    }

    fn logits(&self, states: &States) -> Logits {
        self.lm_head.forward(&(states * self.scale))
    }

    /// The last token is never read.
    fn decoder_context(&self) -> usize {
        MAX_TOKENS - 1
    }

    fn vocabulary(&self) -> usize {
        self.shared.weight.tensor().size::<0>().get()
    }
}
