//! The Llama family.

use super::fields::Fields;
use super::language::{last, load};
use super::rope::rotary;
use super::{Batch, Decode, LanguageModel, Logits, ModelFiles, Seq, Tokens, Vocab, limits};
use crate::io::TensorFile;
use crate::network::Config;
use crate::prelude::*;
use crate::shape::check;
use crate::tensor::misfit;
use crate::tensor::raw;

dim!(Width, Heads, KeyHeads, HeadWidth, Hidden, Context);

type Features = Tensor<shape![Batch, Seq, Width]>;

#[derive(Module, Clone, Debug)]
struct Block {
    input_layernorm: RmsNorm<Width>,
    self_attn: GroupedQueryAttention<Width, Heads, KeyHeads, HeadWidth>,
    post_attention_layernorm: RmsNorm<Width>,
    mlp: SwiGlu<Width, Hidden>,
}

impl Block {
    fn attend(&self, x: &Features, rotation: &Rotation<HeadWidth>, cache: Option<&mut KvCache>) -> Features {
        x + self.self_attn.forward_cached(&self.input_layernorm.forward(x), Some(rotation), cache)
    }

    fn feed(&self, x: &Features) -> Features {
        x + self.mlp.forward(&self.post_attention_layernorm.forward(x))
    }
}

/// Llama 1 to 3 and the models of the same build, such as SmolLM, Qwen2, and Mistral without a sliding window.
///
/// Its parameters have the names that they have in the files.
#[derive(Module, Clone, Debug)]
pub struct Llama {
    #[module(rename = "model.embed_tokens")]
    tokens: Embedding<Vocab, Width>,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm<Width>,
    lm_head: Dense<Width, Vocab>,
    rotary: Rotary<HeadWidth>,
    context: Size<Context>,
}

impl Llama {
    pub(super) const KINDS: [&str; 3] = ["llama", "mistral", "qwen2"];

    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let kind = config.kind("model_type", &Self::KINDS)?;
        let is_qwen = kind == "qwen2";
        let vocab = config.size("vocab_size", limits::OUTPUTS)?;
        let width = config.size::<Width>("hidden_size", limits::WIDTH)?;
        let hidden = config.size("intermediate_size", limits::HIDDEN)?;
        let heads = config.size::<Heads>("num_attention_heads", limits::HEADS)?;
        let key_heads = config.size_or("num_key_value_heads", heads.get(), limits::HEADS)?;
        let head_width = config.size_or("head_dim", width.get() / heads.get(), limits::HEAD_WIDTH)?;
        let context = config.size::<Context>("max_position_embeddings", limits::CONTEXT)?;
        let layers = config.layers("num_hidden_layers")?;
        let rotary = rotary(config, head_width, context.get())?;
        config.only("hidden_act", &["silu".into(), "swish".into()])?;
        for option in ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"] {
            config.only(option, &[false.into()])?;
        }
        // Only null turns Mistral's window off.
        let window =
            config.get("sliding_window").map_or(Ok(Some(4096)), |window| window.parse::<Option<usize>>())?;
        if let Some(window) = window.filter(|&window| kind == "mistral" && window < context.get()) {
            return Err(config.error(format_args!("`sliding_window` is {window}, which is not implemented")));
        }

        let norm = RmsNorm::new_sized(width).eps(config.eps("rms_norm_eps", 1e-6)?);
        let tokens = Embedding::new_sized(vocab, width, rng);
        let block = |_| {
            let mut self_attn = GroupedQueryAttention::new_sized(width, heads, key_heads, head_width, rng);
            if is_qwen {
                self_attn.query = Dense::new_sized(width, heads * head_width, rng);
                [self_attn.key, self_attn.value] =
                    [(); 2].map(|()| Dense::new_sized(width, key_heads * head_width, rng));
            }
            let mlp = SwiGlu::new_sized(width, hidden, rng);
            Block { input_layernorm: norm.clone(), self_attn, post_attention_layernorm: norm.clone(), mlp }
        };
        let blocks = (0..layers).map(block).collect();
        let lm_head = match config.or("tie_word_embeddings", false)? {
            true => tokens.tied_head(),
            false => Dense::new_sized(width, vocab, rng).without_bias(),
        };
        Ok(Self { tokens, blocks, norm, lm_head, rotary, context })
    }

    /// The model in `files`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        // Older files hold the rotary frequencies, which follow from the config.
        let as_ours =
            |file: TensorFile| file.renamed(|name| (!name.ends_with(".inv_freq")).then(|| name.to_owned()));
        load(files, Self::new, |model| model.set_precision(precision), as_ours)
    }

    /// With caches, only the last position is wanted, so the last block's MLP gets no other.
    fn features(&self, tokens: &Tokens, rotation: &Rotation<HeadWidth>, caches: &mut [KvCache]) -> Features {
        let (len, mut x) = (tokens.size::<1>().get(), self.tokens.forward(tokens));
        for (at, block) in self.blocks.iter().enumerate() {
            x = block.attend(&x, rotation, caches.get_mut(at));
            if at + 1 == caches.len() && len > 1 {
                x = x.narrow_sized::<1, _>(len - 1, Seq::size(1));
            }
            x = block.feed(&x);
        }
        x
    }
}

impl Forward<Tokens> for Llama {
    type Output = Logits;

    fn forward(&self, tokens: &Tokens) -> Logits {
        let len = tokens.size::<1>().get();
        let fits = check::at_most(Some(len), Some(self.context()), "# tokens do not fit a context of #");
        misfit::report(raw::require("Llama", fits));
        self.lm_head.forward(&self.norm.forward(&self.features(tokens, &self.rotary.at(0, len), &mut [])))
    }
}

impl LanguageModel for Llama {
    fn decode(&self, capacity: usize) -> Decode<'_> {
        let caches = vec![KvCache::new(capacity); self.blocks.len()];
        Decode::compiled(caches, self.context(), |caches, tokens| {
            let start = caches.first().map_or_else(Tensor::zeros, KvCache::position);
            let rotation = self.rotary.at_position(&start, tokens.size::<1>().get());
            self.lm_head.forward(&self.norm.forward(&last(&self.features(tokens, &rotation, caches))))
        })
    }

    fn context(&self) -> usize {
        self.context.get()
    }
}
