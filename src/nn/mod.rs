//! Layers and losses.
//!
//! Layers are generic over dims. `new` takes constant ones; `new_sized` takes run-time sizes, as from a config file.

mod attention;
mod decoder;
mod dense;
mod dropout;
mod embedding;
mod loss;
mod norm;

pub use attention::CausalSelfAttention;
pub use decoder::{Decoder, DecoderBlock, FeedForward};
pub use dense::{Dense, Linear};
pub use dropout::Dropout;
pub use embedding::{Embedding, LearnedPositions};
pub use loss::cross_entropy;
pub use norm::LayerNorm;

// The standard derives refuse a macro in the field of a generic struct, but take an alias of it.
type Vector<D> = crate::shape![D];
type Matrix<Rows, Cols> = crate::shape![Rows, Cols];
