//! The attention layer, the MLP and the block of every transformer.
//!
//! Each has one forward pass, written on borrowed, untyped parts. The [`presets`] hold the same parts with all their
//! sizes in their types, and lend them to that pass.

mod attention;
mod attention_config;
mod attention_pass;
mod block;
mod mlp;
mod names;
mod presets;
mod residual;

pub use attention::MultiHeadAttention;
pub use attention_config::AttentionConfig;
pub use attention_pass::KeysAndValues;
pub use block::TransformerBlock;
pub use mlp::{BlockMlp, Mlp, MlpConfig};
pub use names::{AttentionNames, BlockNames, MlpNames};
pub use presets::*;

use super::Dense;
use crate::shape::{Dim, Dyn};
use crate::{DynTensor, Forward, Rng};

/// A projection or a norm of any dims. Unlike a `dyn Forward`, it reports a shape error at the user's line.
trait Part {
    #[track_caller]
    fn apply(&self, x: &DynTensor) -> DynTensor;
}

impl<L: Forward<DynTensor, Output = DynTensor>> Part for L {
    fn apply(&self, x: &DynTensor) -> DynTensor {
        self.forward(x)
    }
}

type Projection = Dense<Dyn, Dyn>;

fn projection(inputs: usize, outputs: usize, has_bias: bool, rng: &mut Rng) -> Projection {
    let layer = Dense::new_sized(Dyn::size(inputs), Dyn::size(outputs), rng);
    if has_bias { layer } else { layer.without_bias() }
}
