//! The command line.

use std::path::PathBuf;

use clap::Parser;

use crate::common::{On, at_least_one, not_empty, not_negative, positive, share};

/// Trains a small byte-level GPT on a text file, and prints a sample of what it writes.
#[derive(Parser)]
#[command(name = "tiny_lm", allow_negative_numbers = true)]
pub struct Options {
    /// Any file of text; its last tenth is held out [default: the prose of this project's manual]
    pub corpus: Option<PathBuf>,
    /// Training steps in all, which counts those of a run that is resumed
    #[arg(long, default_value_t = 800)]
    pub steps: u64,
    /// Windows of 128 bytes in each step, on all ranks together
    #[arg(long, default_value_t = 4, value_parser = at_least_one)]
    pub batch_size: usize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 1e-3, value_parser = positive)]
    pub learning_rate: f64,
    /// The share of activations that dropout zeros
    #[arg(long, default_value_t = 0.1, value_parser = share)]
    pub dropout: f64,
    /// Steps between validations
    #[arg(long, default_value_t = 100, value_parser = at_least_one)]
    pub eval_interval: usize,
    /// Batches in each validation
    #[arg(long, default_value_t = 2, value_parser = at_least_one)]
    pub eval_batches: usize,
    /// Steps between lines of training loss
    #[arg(long, default_value_t = 10, value_parser = at_least_one)]
    pub log_interval: usize,
    /// Where to save the run: at intervals, at the end, and on Ctrl-C
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<PathBuf>,
    /// Steps between checkpoints
    #[arg(long, default_value_t = 100, value_parser = at_least_one)]
    pub checkpoint_interval: usize,
    /// Goes on from the checkpoint, with its corpus and its settings of training unless others are given
    #[arg(long, requires = "checkpoint")]
    pub resume: bool,
    /// The text that the sample continues [default: a newline]
    #[arg(long, default_value = "\n", hide_default_value = true, allow_hyphen_values = true, value_parser = not_empty)]
    pub prompt: String,
    /// Bytes to sample
    #[arg(long, default_value_t = 200)]
    pub generate: usize,
    /// Higher is bolder; 0 always takes the likeliest byte
    #[arg(long, default_value_t = 0.5, value_parser = not_negative)]
    pub temperature: f64,
    /// Samples among this many of the likeliest bytes
    #[arg(long, default_value_t = 40, value_parser = at_least_one)]
    pub top_k: usize,
    /// Decides the weights, the batches, dropout and the sample
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Prints to stderr where the training's time went
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub on: On,
}
