//! The command line.

use std::path::PathBuf;
use std::str::FromStr;

use clap::Parser;

/// Trains a small byte-level GPT on a text file, and prints a sample of what it writes.
#[derive(Parser)]
#[command(name = "tiny_lm", allow_negative_numbers = true)]
pub struct Options {
    /// Any file of text; its last tenth is held out [default: this project's manual]
    pub corpus: Option<PathBuf>,
    /// Training steps
    #[arg(long, default_value_t = 1000)]
    pub steps: u64,
    /// Windows of 128 bytes in each step
    #[arg(long, default_value_t = 1, value_parser = at_least_one)]
    pub batch_size: usize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 3e-4, value_parser = positive)]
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
    /// The text that the sample continues [default: a newline]
    #[arg(long, default_value = "\n", hide_default_value = true, allow_hyphen_values = true, value_parser = not_empty)]
    pub prompt: String,
    /// Bytes to sample
    #[arg(long, default_value_t = 200)]
    pub generate: usize,
    /// Higher is bolder; 0 always takes the likeliest byte
    #[arg(long, default_value_t = 0.8, value_parser = not_negative)]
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
}

impl Options {
    /// A mistake comes back as one line. Asked for help, it prints that and exits.
    pub fn from_command_line() -> Result<Self, String> {
        Self::try_parse().map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })
    }
}

fn checked<T: FromStr>(text: &str, is_valid: impl Fn(&T) -> bool, expected: &str) -> Result<T, String> {
    text.parse().ok().filter(is_valid).ok_or_else(|| format!("expected {expected}"))
}

fn at_least_one(text: &str) -> Result<usize, String> {
    checked(text, |&n| n >= 1, "a whole number of at least 1")
}

fn positive(text: &str) -> Result<f64, String> {
    checked(text, |x: &f64| x.is_finite() && *x > 0.0, "a number above 0")
}

fn not_negative(text: &str) -> Result<f64, String> {
    checked(text, |x: &f64| x.is_finite() && *x >= 0.0, "a number of at least 0")
}

fn share(text: &str) -> Result<f64, String> {
    checked(text, |x| (0.0..1.0).contains(x), "a number of at least 0 and below 1")
}

fn not_empty(text: &str) -> Result<String, String> {
    checked(text, |text: &String| !text.is_empty(), "at least one character")
}
