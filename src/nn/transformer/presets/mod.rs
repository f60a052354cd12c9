//! Common kinds of attention, MLP and block, with all their sizes in their types and their parts in public fields.

mod attention;
mod cross_attention;
mod decoder;
mod encoder;
mod gated;
mod grouped;

pub use attention::{CausalSelfAttention, SelfAttention};
pub use cross_attention::CrossAttention;
pub use decoder::{Decoder, DecoderBlock, FeedForward};
pub use encoder::EncoderBlock;
pub use gated::SwiGlu;
pub use grouped::GroupedQueryAttention;
