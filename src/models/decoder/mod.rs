//! One decoder for Llama and its relatives, and the [`Families`] of configs that describe it.

mod architecture;
mod block;
mod families;
mod layer;
mod layer_inputs;
pub(super) mod layout;
mod rope;

pub use architecture::{Architecture, ClampedSwiGlu, LayerInputs, ToArchitecture};
use block::{Block, HeadDim};
pub use families::Families;
pub(super) use families::{FULL, LINEAR, SLIDING};
pub use layer::{Experts, KeySource, Layer};
use layer_inputs::LayerEmbeddings;
pub use rope::Rope;

use super::dims::HiddenSize;
use super::loading::{build, fill};
use super::transformer::evaluating;
use super::{Batch, HiddenStates, LanguageModel, Logits, ModelFiles, Seq, Tokens, Vocab, tied};
use crate::TensorOf;
use crate::nn::{Cache, Positions, Rotation};
use crate::prelude::*;

/// A transformer that predicts the next token, of any [`Architecture`].
///
/// Its parameters have the names that they have in Hugging Face's files. The experts of a layer are stacked.
#[derive(Module, Clone, Debug)]
pub struct CausalLm {
    #[module(rename = "model.embed_tokens")]
    tokens: Embedding<Vocab, HiddenSize>,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm<HiddenSize>,
    #[module(rename = "model")]
    layer_embeddings: Option<LayerEmbeddings>,
    lm_head: Dense<HiddenSize, Vocab>,
    #[module(skip)]
    architecture: Architecture,
    /// Each rope once, so that the layers that have it share its angles.
    rotaries: Vec<Rotary<HeadDim>>,
    /// For each layer, which of them it has.
    #[module(skip)]
    rotary_of_layer: Vec<Option<usize>>,
}

impl CausalLm {
    /// The model of a `config.json` of one of the library's [`Families`], or of an [`Architecture`], with random weights,
    /// in evaluation mode.
    ///
    /// # Errors
    /// If the family is unknown, an option is not implemented, the sizes do not fit each other, or a number is out of range.
    pub fn new(config: &impl ToArchitecture, rng: &mut Rng) -> Result<Self> {
        Self::of(config.to_architecture()?, rng)
    }

    fn of(architecture: Architecture, rng: &mut Rng) -> Result<Self> {
        architecture.check()?;
        let vocab_size = Vocab::size(architecture.vocab_size);
        let hidden_size = HiddenSize::size(architecture.hidden_size);
        let tokens = Embedding::new_sized(vocab_size, hidden_size, rng);
        let blocks = architecture.layers.iter().map(|layer| Block::new(&architecture, layer, rng)).collect();
        let lm_head = if architecture.tied_head {
            tokens.tied_head()
        } else {
            Dense::new_sized(hidden_size, vocab_size, rng).without_bias()
        };
        let norm = block::norm(&architecture, hidden_size);
        let layer_embeddings =
            architecture.layer_inputs.map(|sizes| LayerEmbeddings::new(&architecture, sizes, rng));

        let rope_of = |layer: &Layer| Some((layer.rope.clone()?, architecture.head_dim_of(layer)));
        let (mut ropes, mut rotaries) = (Vec::new(), Vec::new());
        for rope in architecture.layers.iter().filter_map(rope_of) {
            if !ropes.contains(&rope) {
                rotaries.push(rope.0.rotary(HeadDim::size(rope.1))?);
                ropes.push(rope);
            }
        }
        let index_of = |layer| rope_of(layer).and_then(|own| ropes.iter().position(|rope| *rope == own));
        let rotary_of_layer = architecture.layers.iter().map(index_of).collect();
        Ok(evaluating(Self {
            tokens,
            blocks,
            norm,
            layer_embeddings,
            lm_head,
            architecture,
            rotaries,
            rotary_of_layer,
        }))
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
        let stored = match files.gguf() {
            Some(gguf) => gguf.weights_for(precision)?,
            None => files.weights()?,
        };
        let mut weights = layout::as_ours(&stored, files, architecture)?;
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

    fn rotations(&self, positions: &Positions) -> Vec<Rotation<HeadDim>> {
        self.rotaries.iter().map(|rotary| rotary.at_positions(positions)).collect()
    }
}

impl<X: TensorOf<shape![Batch, Seq], u32>> Forward<X> for CausalLm {
    type Output = Logits;

    fn forward(&self, tokens: &X) -> Logits {
        self.head(&self.hidden_states(tokens.tensor()))
    }
}

impl LanguageModel for CausalLm {
    fn backbone(&self, tokens: &Tokens, positions: &Positions, cache: &mut Cache) -> HiddenStates {
        let mut x = self.tokens.forward(tokens);
        if let Some(scale) = self.architecture.embedding_scale {
            x = x * scale as f32;
        }
        let mut layer_inputs =
            self.layer_embeddings.as_ref().map(|embeddings| embeddings.forward(tokens, &x));
        let mut rotations = self.rotations(positions);
        let layers = &self.architecture.layers;
        // Past this layer nothing is kept of a token, so only those go on whose logits are wanted.
        let last_to_keep = layers.iter().rposition(|layer| !matches!(layer.keys, KeySource::Layer(_)));
        let mut keys = vec![None; layers.len()];
        for (at, block) in self.blocks.iter().enumerate() {
            let rotation = self.rotary_of_layer[at].map(|index| &rotations[index]);
            let source = if let KeySource::Layer(source) = layers[at].keys { source } else { at };
            x = block.attend(&x, rotation, cache, source, &mut keys[source]);
            if Some(at) == last_to_keep {
                x = positions.wanted(&x);
                layer_inputs = layer_inputs.map(|all| positions.wanted(&all));
                rotations = self.rotations(&positions.of_wanted());
            }
            let inputs = self.layer_embeddings.as_ref().zip(layer_inputs.as_ref());
            x = block.feed_forward(&x, inputs.map(|(embeddings, all)| embeddings.of_layer(all, at)));
        }
        self.norm.forward(&x)
    }

    fn head(&self, hidden: &HiddenStates) -> Logits {
        let logits = self.lm_head.forward(hidden);
        match self.architecture.logit_cap {
            Some(cap) => (logits / cap as f32).tanh() * cap as f32,
            None => logits,
        }
    }

    fn context(&self) -> usize {
        self.architecture.context
    }

    fn vocabulary(&self) -> Option<usize> {
        Some(self.architecture.vocab_size)
    }
}
