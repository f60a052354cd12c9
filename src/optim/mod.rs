//! Optimizers.
//!
//! A step evaluates the loss, the gradients and the update as one plan, and overwrites the weights in place
//! unless some tensor still needs the old ones. It is refused, and changes nothing, if a gradient is not
//! finite, or belongs to older weights or to another model.

mod adamw;
mod sgd;
mod step;

pub use adamw::AdamW;
pub use sgd::Sgd;
