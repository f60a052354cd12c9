//! T5 and Flan-T5: from a text to a text.

use super::dims::{Batch, HiddenSize, Seq, Vocab};
use super::encoder::TextBatch;
use super::fields::Fields;
use super::language::{check_length, last};
use super::loading::load;
use super::session::Request;
use super::settings::{architectures, generation};
use super::transformer::{
    self, Activation, AttentionNames, Block, HeadWidth, Heads, Memory, Names, Norm, Options, Style,
};
use super::{Decode, Logits, ModelFiles, Tokens, limits, seq2seq, tied};
use crate::AttentionOptions;
use crate::TensorOf;
use crate::io::TensorFile;
use crate::network::Config;
use crate::prelude::*;
use crate::shape::Dyn;
use crate::tensor::on_no_device;

dim!(Buckets, Distances);

/// It has no limit of its own, but its biases take memory in the square of the length.
const MOST_TOKENS: usize = 4096;

const EMBEDDINGS: [&str; 3] = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"];
const HEAD: &str = "lm_head.weight";

const ENCODER: Names = Names {
    attention: AttentionNames {
        query_key_value: ["layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v"],
        out: "layer.0.SelfAttention.o",
        norm: "layer.0.layer_norm",
    },
    cross_attention: None,
    gate: None,
    up: "layer.1.DenseReluDense.wi",
    down: "layer.1.DenseReluDense.wo",
    mlp_norm: "layer.1.layer_norm",
};
const DECODER: Names = Names {
    cross_attention: Some(AttentionNames {
        query_key_value: [
            "layer.1.EncDecAttention.q",
            "layer.1.EncDecAttention.k",
            "layer.1.EncDecAttention.v",
        ],
        out: "layer.1.EncDecAttention.o",
        norm: "layer.1.layer_norm",
    }),
    up: "layer.2.DenseReluDense.wi",
    down: "layer.2.DenseReluDense.wo",
    mlp_norm: "layer.2.layer_norm",
    ..ENCODER
};
const GATED: [Names; 2] = [
    Names { gate: Some("layer.1.DenseReluDense.wi_0"), up: "layer.1.DenseReluDense.wi_1", ..ENCODER },
    Names { gate: Some("layer.2.DenseReluDense.wi_0"), up: "layer.2.DenseReluDense.wi_1", ..DECODER },
];

/// The encoder or the decoder.
#[derive(Module, Clone, Debug)]
struct Stack {
    #[module(rename = "block")]
    blocks: Vec<Block>,
    #[module(rename = "block.0.layer.0.SelfAttention.relative_attention_bias")]
    biases: Embedding<Buckets, Heads>,
    final_layer_norm: Norm,
    /// That of each distance from a query to a key, from the furthest before it to the furthest after it.
    #[module(skip)]
    buckets: Vec<u32>,
}

/// Half of the buckets are for one distance each, and the others for ranges that grow up to `furthest`.
fn bucket(distance: usize, buckets: usize, furthest: usize) -> usize {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    // In f32, since how that rounds at the ends of the ranges is what the models have learnt.
    let share = libm::logf(distance as f32 / exact as f32) / libm::log(furthest as f64 / exact as f64) as f32;
    (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1)
}

impl Stack {
    fn new(config: &Config, style: &Style, layers: usize, rng: &mut Rng) -> Result<Self> {
        let count = config.number("relative_attention_num_buckets", Some(32), 4..=limits::KERNEL)?;
        let furthest =
            config.number("relative_attention_max_distance", Some(128), count / 2 + 1..=limits::HIDDEN)?;
        let is_decoder = style.names.cross_attention.is_some();
        let bucket_at = |at: usize| match (is_decoder, at.checked_sub(furthest + 1)) {
            (true, _) => bucket(furthest.saturating_sub(at), count, furthest),
            (false, None) => bucket(furthest - at, count / 2, furthest),
            (false, Some(after)) => count / 2 + bucket(after + 1, count / 2, furthest),
        };
        Ok(Self {
            blocks: style.blocks(layers, rng),
            biases: Embedding::new_sized(Buckets::size(count), style.heads, rng),
            final_layer_norm: style.norm(),
            buckets: (0..=2 * furthest).map(|at| bucket_at(at) as u32).collect(),
        })
    }

    /// `options` with the biases for `queries` from `start` on, and `keys` from 0 on. T5 does not scale its scores.
    fn biased(&self, options: Options, start: &Tensor<(), u32>, queries: Size<Seq>, keys: usize) -> Options {
        let furthest = self.buckets.len() as i32 / 2;
        let queries = Tensor::<_, i32>::arange_sized(sizes![queries]) + start.cast::<i32>();
        let distances = Tensor::<_, i32>::arange_sized(sizes![Dyn::size(keys)]) - queries.unsqueeze::<1>();
        let buckets: Tensor<shape![Distances], u32> =
            on_no_device(self.buckets.clone(), &[self.buckets.len()]);
        let biases =
            self.biases.forward(&buckets).gather_rows(&(distances.clamp(-furthest, furthest) + furthest));
        options.scale(1.0).bias(&biases.permute::<axes![2, 0, 1]>()).into_dyn()
    }
}

/// Whether the MLP has a gate, and its activation. Both follow from `feed_forward_proj`, unless they have keys of their own.
fn mlp(config: &Config) -> Result<(bool, Activation)> {
    let kind = config.or("feed_forward_proj", "relu".to_owned())?;
    let is_gated = config.or("is_gated_act", kind.starts_with("gated-"))?;
    if config.optional::<String>("dense_act_fn")?.is_some() {
        return Ok((is_gated, Activation::of(config, "dense_act_fn")?));
    }
    let name = if kind == "gated-gelu" { "gelu_new" } else { kind.trim_start_matches("gated-") };
    Ok((is_gated, Activation::named(name).ok_or_else(|| config.not_implemented("feed_forward_proj"))?))
}

/// A file may hold the embedding under any of its names, or under several. Some have biases that are never used.
fn as_ours(file: &TensorFile) -> Result<TensorFile> {
    let copies: Vec<_> = EMBEDDINGS.iter().filter_map(|name| file.entry(name)).collect();
    let embedding = copies.first().map_or(HEAD, |first| first.name());
    for copy in copies.iter().skip(1) {
        if tied::differ(copies[0], copy)? {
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
    /// The model of a `config.json`, with random weights.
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
        let names = if is_gated { GATED.each_ref() } else { [&ENCODER, &DECODER] };
        let style = Style {
            names: names[0],
            width: config.size("d_model", limits::WIDTH)?,
            heads: config.size("num_heads", limits::HEADS)?,
            head_width: config.size::<HeadWidth>("d_kv", limits::HEAD_WIDTH)?,
            hidden: config.number("d_ff", None, 1..=limits::HIDDEN)?,
            activation,
            eps: config.eps("layer_norm_epsilon", 1e-6)?,
            has_rms_norms: true,
            is_norm_first: true,
            query_key_value_biases: [false; 3],
            has_other_biases: false,
        };
        let layers = config.number("num_layers", None, 1..=limits::LAYERS)?;
        let decoder_layers = config.number("num_decoder_layers", Some(layers), 1..=limits::LAYERS)?;
        let vocabulary = config.size("vocab_size", limits::OUTPUTS)?;
        let shared = Embedding::new_sized(vocabulary, style.width, rng);
        let is_scaled = config.or("scale_decoder_outputs", config.or("tie_word_embeddings", true)?)?;
        Ok(Self {
            encoder: Stack::new(config, &style, layers, rng)?,
            decoder: Stack::new(config, &Style { names: names[1], ..style }, decoder_layers, rng)?,
            lm_head: if is_tied {
                shared.tied_head()
            } else {
                transformer::dense(style.width, vocabulary, false, rng)
            },
            scale: if is_scaled { (style.width.get() as f32).sqrt().recip() } else { 1.0 },
            start: config.or("decoder_start_token_id", 0)?,
            generation_start: config.or("decoder_start_token_id", 0)?,
            end: generation::end_token(config, 1)?,
            shared,
        })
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
        if let Some(path) = files.optional(generation::FILE)? {
            let config = Config::open(path)?;
            model.generation_start = config.or("decoder_start_token_id", model.start)?;
            model.end = generation::end_token(&config, model.end)?;
        }
        Ok(model)
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        MOST_TOKENS
    }

    fn remember(&self, sources: &TextBatch) -> Vec<Memory> {
        let len = sources.tokens.size::<1>();
        let options = self.encoder.biased(sources.self_attention(), &Tensor::zeros(), len, len.get());
        let encoded =
            transformer::encode(&self.encoder.blocks, self.shared.forward(&sources.tokens), &options);
        let encoded = self.encoder.final_layer_norm.forward(&encoded);
        transformer::remember(&self.decoder.blocks, &encoded, &sources.cross_attention().scale(1.0))
    }

    /// The caches, if there are any, have room for `keys`.
    fn scores(&self, tokens: &Tokens, memories: &[Memory], caches: &mut [KvCache], keys: usize) -> Logits {
        let start = caches.first().map_or_else(Tensor::zeros, KvCache::position);
        let options = self.decoder.biased(
            AttentionOptions::new().causal().into_dyn(),
            &start,
            tokens.size::<1>(),
            keys,
        );
        let x = transformer::decode(
            &self.decoder.blocks,
            self.shared.forward(tokens),
            &options,
            memories,
            caches,
        );
        self.lm_head.forward(&(self.decoder.final_layer_norm.forward(&x) * self.scale))
    }

    /// The scores after each of the decoder's `tokens`, which begin with its start token.
    pub fn forward(&self, sources: &TextBatch, tokens: &impl TensorOf<shape![Batch, Seq], u32>) -> Logits {
        let tokens = tokens.tensor();
        self.scores(tokens, &self.remember(sources), &mut [], tokens.size::<1>().get())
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
        check_length(source.len(), 1, MOST_TOKENS, 0)?;
        let memories = self.remember(&TextBatch::from_tokens(&[source], 0)?);
        Memory::eval(&memories)?;
        let capacity = (request.most().min(MOST_TOKENS - 1) + 1).next_multiple_of(64);
        let caches = vec![KvCache::new(capacity); self.decoder.blocks.len()];
        let decode = Decode::compiled(caches, capacity, |caches, tokens| {
            last(&self.scores(tokens, &memories, caches, capacity))
        });
        seq2seq::generate(decode, (&[self.generation_start], self.end), capacity, request, |_, _| {})
    }
}
