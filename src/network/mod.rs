//! Components by name: a registry of ops, layers, losses and optimizers, and networks that are built from configs.
//!
//! ```
//! use shapewise::network::{Config, Network, Registry, Training};
//! use shapewise::prelude::*;
//!
//! let config = Config::from_toml(r#"
//!     input = [2]
//!     layers = [{ type = "linear", outputs = 8 }, "tanh", { type = "linear", outputs = 1 }]
//! "#)?;
//! let registry = Registry::standard();
//! let mut network = Network::new(&config, &registry, &mut Rng::new(0))?;
//!
//! let (x, y) = (Tensor::new([[0f32, 0.], [0., 1.], [1., 0.], [1., 1.]]), Tensor::new([[0f32], [1.], [1.], [0.]]));
//! let training = Training::new(Config::of("adam").set("learning_rate", 0.05), "mse").epochs(200);
//! network.fit(&registry, &training.verbosity(Verbosity::Silent), &x, &y)?;
//! assert_eq!(network.forward(&x).round().abs().to_vec()?, [0., 1., 1., 0.]);
//! # Ok::<(), Error>(())
//! ```

mod layer;
mod limits;
mod loss;
mod op;
mod optimizer;
mod registry;
mod sequence;
mod standard;
mod training;

pub use layer::{LayerContext, LayerPlugin};
pub use loss::LossPlugin;
pub use op::{OpPlugin, Operands};
pub use optimizer::{DynOptimizer, OptimizerPlugin};
pub use registry::{Registry, Table};
pub use sequence::Network;
pub use training::Training;

use crate::error::Error;
pub use crate::io::Config;

/// Adds to an error about an unknown field those that were split off before parsing.
fn also_known(mut error: Error, fields: &[&str]) -> Error {
    if let Error::Config { problem, .. } = &mut error
        && problem.starts_with("unknown field")
    {
        *problem += &format!("; there are also `{}`", fields.join("`, `"));
    }
    error
}
