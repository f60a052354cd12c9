//! Probability distributions, one for each element of a tensor, as in `torch.distributions`.
//!
//! Everything here is an op: it has gradients, and runs on any device, under [`vmap`](crate::vmap) and in a compiled step. A parameter
//! that is out of range gives NaN, since it is not known until it is evaluated.
//!
//! ```
//! use shapewise::{distributions::Normal, prelude::*};
//!
//! let (mean, log_std) = (Tensor::<shape![8, 2]>::ones(), Tensor::<shape![2]>::zeros());
//! let posterior = Normal::new(&mean, log_std.exp());
//! let latents: Tensor<shape![8, 2]> = posterior.sample(&mut Rng::new(0));
//! assert_eq!(posterior.kl_divergence(&Normal::standard()).mean_all().item()?, 0.5);
//! # Ok::<(), Error>(())
//! ```

mod beta;
mod categorical;
mod normal;

pub use beta::Beta;
pub use categorical::Categorical;
pub use normal::Normal;

use crate::error::Result;
use crate::graph::Node;
use crate::ir::broadcast_shapes;
use crate::tensor::raw::Raw;

/// Two parameters in the shape that they broadcast to.
fn broadcast(distribution: &'static str, first: &Raw, second: &Raw) -> Result<[Node; 2]> {
    first.broadcasts(distribution, second, 0)?;
    let shape = broadcast_shapes(first.node.shape(), second.node.shape()).expect("they broadcast");
    Ok([first.node.expand(&shape), second.node.expand(&shape)])
}

/// `count` copies of a parameter, along a new first axis.
fn repeated(parameter: &Node, count: usize) -> Node {
    parameter.expand(&[&[count], parameter.shape()].concat())
}
