//! GPT-2.

use super::dims::HiddenSize;
use super::fields::Fields;
use super::loading::{build, fill};
use super::settings::architectures::GPT2;
use super::transformer::{dropout_rate, dropout_seeds, evaluating};
use super::{Batch, HiddenStates, LanguageModel, Logits, ModelFiles, Seq, Tokens, Vocab, limits, tied};
use crate::TensorOf;
use crate::io::Config;
use crate::nn::{Activation, Cache, Positions};
use crate::prelude::*;

dim!(HeadDim, Context);

/// GPT-2.
///
/// Its parameters have the paths and layouts of this library's layers, such as `decoder.blocks.0.attn.qkv.weight`, and
/// not those of the files. So transformers does not read what `save_weights` writes, but [`ModelFiles::save`]'s folder.
///
/// A few of its features are in the hundreds, so two tables are spared coarse rounding. The positions, which are only
/// looked up, stay f32 in any precision, and under bf16 the head is f16, which is as small and eight times as fine.
#[derive(Module, Clone, Debug)]
pub struct Gpt2 {
    tokens: Embedding<Vocab, HiddenSize>,
    positions: LearnedPositions<Context, HiddenSize>,
    dropout: Dropout,
    #[module(rename = "decoder.blocks")]
    blocks: Vec<TransformerBlock<HiddenSize, HeadDim>>,
    #[module(rename = "decoder.norm")]
    norm: LayerNorm<HiddenSize>,
    head: Dense<HiddenSize, Vocab>,
    context: Size<Context>,
    vocab_size: Size<Vocab>,
}

impl Gpt2 {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &["gpt2"])?;
        let config = &GPT2.apply(config)?;
        let vocab = config.size("vocab_size", limits::OUTPUTS)?;
        let hidden_size = config.size::<HiddenSize>("n_embd", limits::HIDDEN_SIZE)?;
        let intermediate_size =
            config.number("n_inner", Some(4 * hidden_size.get()), 1..=limits::INTERMEDIATE_SIZE)?;
        let heads = config.number("n_head", None, 1..=limits::HEADS)?;
        if !hidden_size.get().is_multiple_of(heads) {
            return Err(config
                .error(format_args!("a width of {} does not split into {heads} heads", hidden_size.get())));
        }
        let context = config.size("n_positions", limits::CONTEXT)?;
        let attention_dropout = dropout_rate(config, "attn_pdrop", 0.1)?;
        let residual_dropout = dropout_rate(config, "resid_pdrop", 0.1)?;
        let seeds = &mut dropout_seeds(rng);
        let dropout = Dropout::new(dropout_rate(config, "embd_pdrop", 0.1)?, seeds);

        let norm = LayerNorm::new_sized(hidden_size).eps(config.eps("layer_norm_epsilon", 1e-5)?);
        let attention =
            AttentionConfig::new(heads, HeadDim::size(hidden_size.get() / heads)).fused().causal();
        let mlp = MlpConfig::new(intermediate_size, Activation::GeluTanh);
        let mut blocks = Vec::new();
        for _ in 0..config.layers("n_layer")? {
            let attention = attention.build(hidden_size, rng).dropout(attention_dropout, seeds);
            let block = TransformerBlock::new(norm.clone(), attention, mlp.build(hidden_size, rng));
            blocks.push(block.dropout(residual_dropout, rng));
        }
        let tokens = Embedding::new_sized(vocab, hidden_size, rng);
        let mut head = if config.or("tie_word_embeddings", true)? {
            tokens.tied_head()
        } else {
            Dense::new_sized(hidden_size, vocab, rng).without_bias()
        };
        head.set_precision_rule(|asked| if asked == Precision::BF16 { Precision::F16 } else { asked });
        let mut positions = LearnedPositions::new_sized(context, hidden_size, rng);
        positions.set_precision_rule(|_| Precision::F32);
        Ok(evaluating(Self { tokens, positions, dropout, blocks, norm, head, context, vocab_size: vocab }))
    }

    /// The model in `files`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut model = build(files, Self::new)?;
        let mut weights = as_ours(files.weights()?)?;
        if files.config().or("tie_word_embeddings", true)? {
            weights = tied::untie_if_different(&mut model.head, weights, ["tokens.weight", "head.weight"])?;
        }
        model.set_precision(precision)?;
        fill(model, files, precision, |_| Ok(weights))
    }
}

impl<X: TensorOf<shape![Batch, Seq], u32>> Forward<X> for Gpt2 {
    type Output = Logits;

    fn forward(&self, tokens: &X) -> Logits {
        self.head(&self.hidden_states(tokens.tensor()))
    }
}

impl LanguageModel for Gpt2 {
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates {
        let mut x =
            self.dropout.forward(&self.positions.forward_each(&self.tokens.forward(tokens), positions));
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward_cached(&x, None, cache.layer(layer));
        }
        self.norm.forward(&x)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        self.head.forward(hidden)
    }

    fn context(&self) -> usize {
        self.context.get()
    }

    fn vocabulary(&self) -> Option<usize> {
        Some(self.vocab_size.get())
    }
}

/// How a name in the files begins, and ours.
const STARTS: [[&str; 2]; 5] = [
    ["transformer.wte.", "tokens."],
    ["transformer.wpe.", "positions."],
    ["lm_head.", "head."],
    ["transformer.ln_f.", "decoder.norm."],
    ["transformer.h.", "decoder.blocks."],
];
/// Likewise within a block.
const PARTS: [[&str; 2]; 6] = [
    [".ln_1.", ".attn_norm."],
    [".ln_2.", ".mlp_norm."],
    [".attn.c_attn.", ".attn.qkv."],
    [".attn.c_proj.", ".attn.out."],
    [".mlp.c_fc.", ".mlp.up."],
    [".mlp.c_proj.", ".mlp.down."],
];

/// Some files leave out `transformer.`.
pub(super) fn our_name(name: &str) -> String {
    let name = name.trim_start_matches("transformer.");
    let start = STARTS.iter().find_map(|[theirs, ours]| {
        name.strip_prefix(theirs.trim_start_matches("transformer.")).map(|rest| format!("{ours}{rest}"))
    });
    PARTS
        .iter()
        .fold(start.unwrap_or_else(|| name.to_owned()), |name, [theirs, ours]| name.replacen(theirs, ours, 1))
}

pub(super) fn their_name(name: &str) -> String {
    let start = STARTS
        .iter()
        .find_map(|[theirs, ours]| name.strip_prefix(ours).map(|rest| format!("{theirs}{rest}")));
    PARTS
        .iter()
        .fold(start.unwrap_or_else(|| name.to_owned()), |name, [theirs, ours]| name.replacen(ours, theirs, 1))
}

/// The files store linear weights as `[in, out]`.
pub(super) fn is_transposed(their_name: &str) -> bool {
    their_name.contains(".c_") && their_name.ends_with(".weight")
}

/// Some files hold attention masks too.
fn as_ours(file: TensorFile) -> Result<TensorFile> {
    let is_mask = |name: &str| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    file.transposed(is_transposed).renamed(|name| (!is_mask(name)).then(|| our_name(name)))
}
