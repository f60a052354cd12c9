//! Layers, losses and initializers.
//!
//! Layers are generic over dims. `new` takes constant ones; `new_sized` takes run-time sizes, as from a config file.
//! A tuple of layers is a layer too, which runs them in order.

mod activation;
mod batch_norm;
mod cache;
mod class_loss;
mod convolution;
mod ctc;
mod decode_state;
mod decode_step;
mod dense;
mod dropout;
mod embedding;
mod experts;
mod gated_delta;
mod group_norm;
mod init;
pub(crate) mod lora;
mod loss;
mod norm;
mod pool;
mod positions;
mod recurrent;
mod rotary;
mod routing;
mod state_space;
mod transformer;

pub use crate::tensor::DynWindow;
pub use activation::*;
pub use batch_norm::BatchNorm;
pub use cache::*;
pub use class_loss::{CrossEntropy, cross_entropy, nll_loss, soft_cross_entropy};
pub use convolution::*;
pub use ctc::{Ctc, ctc_loss};
pub use decode_state::DecodeState;
pub use decode_step::DecodeStep;
pub use dense::{Dense, Linear};
pub use dropout::Dropout;
pub use embedding::{Embedding, LearnedPositions};
pub use experts::MixtureOfExperts;
pub use gated_delta::{GatedDeltaConfig, GatedDeltaNet};
pub use group_norm::{GroupNorm, InstanceNorm};
pub use init::Init;
pub use lora::Lora;
pub use loss::*;
pub use norm::{BiaslessNorm, LayerNorm, Norm, RmsNorm, WeightlessNorm};
pub use pool::*;
pub use positions::*;
pub use recurrent::{Bidirectional, Directions, Forwards, Gru, Lstm, Optional, RecurrentState};
pub use rotary::{Pairing, RopeScaling, Rotary, Rotation};
pub use routing::Routing;
pub use state_space::{CausalConv1d, SelectiveScan};
pub use transformer::*;

/// The losses without their mean: one for each element, or for each row of classes. PyTorch's `reduction="none"`.
pub mod unreduced {
    pub use super::class_loss::each::*;
    pub use super::ctc::each::*;
    pub use super::loss::each::*;
}

// The standard derives refuse a macro in the field of a generic struct, but take an alias of it.
type Vector<D> = crate::shape![D];
type Matrix<Rows, Cols> = crate::shape![Rows, Cols];
