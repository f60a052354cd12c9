//! Mamba.

use super::dims::HiddenSize;
use super::fields::Fields;
use super::loading::{build, fill};
use super::settings::architectures::MAMBA;
use super::{Batch, HiddenStates, LanguageModel, Logits, ModelFiles, Seq, Tokens, Vocab, limits, tied};
use crate::TensorOf;
use crate::Visitor;
use crate::io::Config;
use crate::nn::{Cache, Positions};
use crate::prelude::*;

dim!(Inner, State, Kernel, Rank);

#[derive(Clone, Debug)]
struct Mixer {
    /// The input and its gate.
    in_proj: Dense<HiddenSize, Sum<Inner, Inner>>,
    conv1d: CausalConv1d<Inner, Kernel>,
    /// The step sizes in few features, then `B` and `C`.
    x_proj: Dense<Inner, Sum<Rank, Sum<State, State>>>,
    dt_proj: Dense<Rank, Inner>,
    scan: SelectiveScan<Inner, State>,
    out_proj: Dense<Inner, HiddenSize>,
    sizes: (Size<Inner>, Size<State>, Size<Rank>),
}

#[diagnostic::do_not_recommend]
impl Module for Mixer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child("in_proj", &self.in_proj);
        visitor.child("conv1d", &self.conv1d);
        visitor.child("x_proj", &self.x_proj);
        visitor.child("dt_proj", &self.dt_proj);
        // In the files, the scan's parameters are the mixer's own.
        self.scan.visit(visitor);
        visitor.child("out_proj", &self.out_proj);
    }
}

impl Mixer {
    /// All that the mixer of this `layer` needs of the tokens before are its last inputs, and the scan's state.
    fn forward(&self, x: &HiddenStates, layer: usize, cache: &mut Cache) -> HiddenStates {
        let (inner, state, rank) = self.sizes;
        let (x, gate) = self.in_proj.forward(x).split_sized::<-1, _, _>(inner, inner);
        let x = cache.with_state(2 * layer, |past| self.conv1d.forward_cached(&x, past)).silu();
        let (steps, others) = self.x_proj.forward(&x).split_sized::<-1, _, _>(rank, state + state);
        let (b, c) = others.split_sized::<-1, _, _>(state, state);
        let steps = self.dt_proj.forward(&steps).softplus();
        let y =
            cache.with_state(2 * layer + 1, |state| self.scan.forward_cached(&x, &steps, [&b, &c], state));
        self.out_proj.forward(&(y * gate.silu()))
    }
}

#[derive(Module, Clone, Debug)]
struct Block {
    norm: RmsNorm<HiddenSize>,
    mixer: Mixer,
}

/// Mamba, as transformers stores it. It decodes in constant time and memory a token, and has no limit on length.
///
/// Its parameters have the names that they have in the files.
#[derive(Module, Clone, Debug)]
pub struct Mamba {
    #[module(rename = "backbone.embeddings")]
    tokens: Embedding<Vocab, HiddenSize>,
    #[module(rename = "backbone.layers")]
    blocks: Vec<Block>,
    #[module(rename = "backbone.norm_f")]
    norm: RmsNorm<HiddenSize>,
    lm_head: Dense<HiddenSize, Vocab>,
    vocabulary: Size<Vocab>,
}

impl Mamba {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        config.kind("model_type", &["mamba"])?;
        let config = &MAMBA.apply(config)?;
        let vocab = config.size("vocab_size", limits::OUTPUTS)?;
        let hidden_size = config.size::<HiddenSize>("hidden_size", limits::HIDDEN_SIZE)?;
        let expanded = usize::from(config.or("expand", 2u8)?) * hidden_size.get();
        let inner = config.size_or("intermediate_size", expanded, limits::INTERMEDIATE_SIZE)?;
        let state = config.size_or("state_size", 16, limits::STATE_SIZE)?;
        let kernel = config.size_or("conv_kernel", 4, limits::KERNEL)?;
        let layers = config.layers("num_hidden_layers")?;
        let rank = match config.only("time_step_rank", &["auto".into()]) {
            Ok(()) => Rank::size(hidden_size.get().div_ceil(16)),
            Err(_) => config.size("time_step_rank", limits::HIDDEN_SIZE)?,
        };

        let norm = RmsNorm::new_sized(hidden_size).eps(config.eps("layer_norm_epsilon", 1e-5)?);
        let tokens = Embedding::new_sized(vocab, hidden_size, rng);
        let block = |_| Block {
            norm: norm.clone(),
            mixer: Mixer {
                in_proj: Dense::new_sized(hidden_size, inner + inner, rng).without_bias(),
                conv1d: CausalConv1d::new_sized(inner, kernel, rng),
                x_proj: Dense::new_sized(inner, rank + (state + state), rng).without_bias(),
                dt_proj: Dense::new_sized(rank, inner, rng),
                scan: SelectiveScan::new_sized(inner, state),
                out_proj: Dense::new_sized(inner, hidden_size, rng).without_bias(),
                sizes: (inner, state, rank),
            },
        };
        let blocks = (0..layers).map(block).collect();
        let lm_head = if config.or("tie_word_embeddings", true)? {
            tokens.tied_head()
        } else {
            Dense::new_sized(hidden_size, vocab, rng).without_bias()
        };
        Ok(Self { tokens, blocks, norm, lm_head, vocabulary: vocab })
    }

    /// The model in `files`.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut model = build(files, Self::new)?;
        // The first files have the embedding's name in the singular.
        let weights = files.weights()?.renamed(|name| Some(name.replace("embedding.", "embeddings.")))?;
        let mut weights = tied::with_prefix(&weights, "backbone.", &["embeddings.", "layers.", "norm_f."])?;
        if files.config().or("tie_word_embeddings", true)? {
            let names = ["backbone.embeddings.weight", "lm_head.weight"];
            weights = tied::untie_if_different(&mut model.lm_head, weights, names)?;
        }
        model.set_precision(precision)?;
        fill(model, files, precision, |_| Ok(weights))
    }
}

impl<X: TensorOf<shape![Batch, Seq], u32>> Forward<X> for Mamba {
    type Output = Logits;

    fn forward(&self, tokens: &X) -> Logits {
        self.head(&self.hidden_states(tokens.tensor()))
    }
}

impl LanguageModel for Mamba {
    fn backbone(&self, tokens: &Tokens, _positions: &Positions, cache: &mut Cache) -> HiddenStates {
        let mut x = self.tokens.forward(tokens);
        for (layer, block) in self.blocks.iter().enumerate() {
            x = &x + block.mixer.forward(&block.norm.forward(&x), layer, cache);
        }
        self.norm.forward(&x)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        self.lm_head.forward(hidden)
    }

    fn context(&self) -> usize {
        usize::MAX
    }

    fn vocabulary(&self) -> Option<usize> {
        Some(self.vocabulary.get())
    }
}
