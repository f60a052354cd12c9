//! Batches, checkpoints, a training loop and data-parallel training. Each can be used without the others.

mod batches;
mod checkpoint;
mod cluster;
mod history;
mod log;
mod measure;
mod run;
mod trainer;

pub use batches::{Batches, Dataset};
pub use checkpoint::{Checkpoint, Progress};
pub use cluster::Cluster;
pub use history::History;
pub use log::Verbosity;
pub use trainer::Trainer;
