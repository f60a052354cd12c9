//! One decoder for Llama and its relatives, and the [`Families`] of configs that describe it.

mod architecture;
mod block;
mod families;
pub(super) mod layout;
mod rope;

pub use architecture::{Architecture, Experts, Layer};
use block::{Block, Features, Width};
pub use families::Families;
pub(super) use families::{FULL, SLIDING};
pub use rope::Rope;

use super::language::last;
use super::loading::{build, fill};
use super::packed::{Packed, Rows};
use super::{Batch, Decode, LanguageModel, Logits, ModelFiles, Seq, Tokens, Vocab, tied};
use crate::TensorOf;
use crate::nn::Positions;
use crate::prelude::*;
use crate::shape::check;
use crate::tensor::{misfit, raw};

/// A transformer that predicts the next token, of any [`Architecture`].
///
/// Its parameters have the names that they have in Hugging Face's files. The experts of a layer are stacked.
#[derive(Module, Clone, Debug)]
pub struct CausalLm {
    #[module(rename = "model.embed_tokens")]
    tokens: Embedding<Vocab, Width>,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm<Width>,
    lm_head: Dense<Width, Vocab>,
    #[module(skip)]
    architecture: Architecture,
}

impl CausalLm {
    /// With random weights.
    ///
    /// # Errors
    /// If the sizes do not fit each other, or a number is out of range.
    pub fn new(architecture: &Architecture, rng: &mut Rng) -> Result<Self> {
        architecture.check()?;
        let vocabulary = Vocab::size(architecture.vocabulary);
        let width = Width::size(architecture.width);
        let tokens = Embedding::new_sized(vocabulary, width, rng);
        let blocks = architecture.layers.iter().map(|layer| Block::new(architecture, layer, rng)).collect();
        let lm_head = match architecture.tied_head {
            true => tokens.tied_head(),
            false => Dense::new_sized(width, vocabulary, rng).without_bias(),
        };
        let norm = block::norm(architecture, width.get());
        Ok(Self { tokens, blocks, norm, lm_head, architecture: architecture.clone() })
    }

    /// The model in `files`, of one of the library's [`Families`].
    ///
    /// # Errors
    /// As for [`Families::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        Families::new().load(files, precision)
    }

    fn load_as(architecture: &Architecture, files: &ModelFiles, precision: Precision) -> Result<Self> {
        let mut model = build(files, |_, rng| Self::new(architecture, rng))?;
        let mut weights = layout::as_ours(files.weights()?)?;
        if architecture.tied_head {
            let names = ["model.embed_tokens.weight", "lm_head.weight"];
            weights = tied::untie_if_different(&mut model.lm_head, weights, names)?;
            model.architecture.tied_head = names.iter().any(|name| weights.entry(name).is_none());
        }
        model.set_precision(precision)?;
        fill(model, files, precision, |_| Ok(weights))
    }

    /// Its sizes and options.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// All up to the last block's attention. What follows is needed only where scores are.
    fn body(&self, tokens: &Tokens, positions: &Positions, caches: &mut [KvCache]) -> Features {
        let mut x = self.tokens.forward(tokens);
        if let Some(scale) = self.architecture.embedding_scale {
            x = x * scale as f32;
        }
        // Layers with the same rope share its angles.
        let mut rotations: Vec<(&Rope, Rotation<_>)> = Vec::new();
        for (at, (block, layer)) in self.blocks.iter().zip(&self.architecture.layers).enumerate() {
            if let Some(rope) =
                layer.rope.as_ref().filter(|rope| rotations.iter().all(|(known, _)| known != rope))
            {
                rotations.push((rope, rope.at(positions)));
            }
            let rotation = rotations.iter().find(|(rope, _)| Some(*rope) == layer.rope.as_ref());
            x = block.attend(&x, rotation.map(|(_, rotation)| rotation), caches.get_mut(at));
            if at + 1 < self.blocks.len() {
                x = block.feed(&x);
            }
        }
        x
    }

    fn head(&self, x: &Features) -> Logits {
        let x = self.blocks.last().map_or_else(|| x.clone(), |block| block.feed(x));
        let logits = self.lm_head.forward(&self.norm.forward(&x));
        self.architecture
            .logit_cap
            .into_iter()
            .fold(logits, |logits, cap| (logits / cap as f32).tanh() * cap as f32)
    }
}

impl<X: TensorOf<shape![Batch, Seq], u32>> Forward<X> for CausalLm {
    type Output = Logits;

    fn forward(&self, tokens: &X) -> Logits {
        let tokens = tokens.tensor();
        let len = tokens.size::<1>();
        let fits =
            check::at_most(Some(len.get()), Some(self.context()), "# tokens do not fit a context of #");
        misfit::report(raw::require("forward", fits));
        self.head(&self.body(tokens, &Positions::new(len.get()), &mut []))
    }
}

impl LanguageModel for CausalLm {
    fn decode(&self, capacity: usize) -> Decode<'_> {
        let caches = vec![KvCache::new(capacity); self.blocks.len()];
        Decode::compiled(caches, self.context(), move |caches, tokens| {
            let len = tokens.size::<1>();
            let start = caches.first().map_or_else(Tensor::zeros, KvCache::position);
            let mut positions = Positions::following(&start, len.get());
            // A cache cannot be turned again, so all positions turn as they will once it is full.
            positions.final_length = Some(capacity.min(self.context()));
            let x = self.body(tokens, &positions, caches);
            last(&self.head(&x.narrow_sized::<1, _>(len.get().saturating_sub(1), Seq::size(1))))
        })
    }

    fn context(&self) -> usize {
        self.architecture.context
    }

    fn vocabulary(&self) -> Option<usize> {
        Some(self.architecture.vocabulary)
    }

    fn packed(&self) -> Option<&dyn Packed> {
        Some(self)
    }
}

impl Packed for CausalLm {
    fn caches(&self) -> usize {
        self.blocks.len()
    }

    fn features(&self, tokens: &Tokens, positions: &Positions, caches: &mut [KvCache]) -> Rows {
        self.body(tokens, positions, caches).rename::<2, _>()
    }

    fn scores(&self, features: &Rows) -> Logits {
        self.head(&features.rename::<2, _>())
    }

    fn threshold(&self) -> Option<usize> {
        self.architecture.layers.iter().find_map(|layer| layer.rope.as_ref()?.threshold())
    }

    fn stretches_from(&self) -> Option<usize> {
        self.architecture.layers.iter().find_map(|layer| layer.rope.as_ref()?.stretches_from())
    }
}
