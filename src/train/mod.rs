//! Batches, checkpoints and a training loop. Each can be used without the others.

mod batches;
mod checkpoint;
mod history;
mod log;
mod run;
mod trainer;

pub use batches::{Batches, Dataset};
pub use checkpoint::{Checkpoint, Progress};
pub use history::History;
pub use log::Verbosity;
pub use trainer::Trainer;
