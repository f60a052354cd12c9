//! Batches, checkpoints, a training loop and data-parallel training. Each can be used without the others.

mod batches;
mod checkpoint;
mod cluster;
mod compiled;
mod draws;
mod history;
#[cfg(feature = "image")]
mod image_folder;
mod log;
mod measure;
mod objective;
mod prefetch;
mod run;
mod step;
mod token_file;
mod trainer;
mod transformed;

pub use batches::{Batches, Dataset};
pub use checkpoint::{Checkpoint, Progress};
pub use cluster::Cluster;
pub use history::History;
#[cfg(feature = "image")]
pub use image_folder::ImageFolder;
pub use log::Verbosity;
pub use step::TrainStep;
pub use token_file::TokenFile;
pub use trainer::{Trainer, TrainerState};
pub use transformed::Transformed;
