//! The command line.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Parser;
use shapewise::Precision;

use crate::common::{self, at_least_one, checked};

/// Serves a model with OpenAI's API. If SHAPEWISE_API_KEY is set, each request must have that key.
#[derive(Parser)]
#[command(name = "serve")]
pub struct Options {
    #[command(flatten)]
    pub model: common::pretrained::Model,
    /// A model for /v1/embeddings, such as sentence-transformers/all-MiniLM-L6-v2
    #[arg(long, value_name = "NAME_OR_DIR")]
    pub embedding_model: Option<PathBuf>,
    /// The address to listen on; any but this machine's own needs SHAPEWISE_API_KEY
    #[arg(long, default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// A Jinja file, in place of the model's own template
    #[arg(long, value_name = "FILE")]
    pub template: Option<PathBuf>,
    /// How the keys and values are kept: f32, f16 or bf16
    #[arg(long, default_value_t = Precision::F32)]
    pub cache: Precision,
    /// The tokens that all running requests have together; later ones wait [default: what fits 2 GiB, up to 131072]
    #[arg(long, value_name = "TOKENS", value_parser = at_least_one)]
    pub cache_budget: Option<usize>,
    /// How many of those tokens are remembered for later prompts that begin alike; 0 is none
    #[arg(long, value_name = "TOKENS", default_value_t = 8192)]
    pub prefix_cache: usize,
    /// Compiles each size of step before it listens, so that no request waits for that; meant for a GPU
    #[arg(long)]
    pub warm_up: bool,
    /// The replies that may be under way or waiting; a request past that gets the status 429
    #[arg(long, value_name = "REPLIES", default_value_t = 512, value_parser = queue)]
    pub queue: usize,
}

fn queue(text: &str) -> Result<usize, String> {
    checked(text, |replies| (1..=1_000_000).contains(replies), "a whole number from 1 to 1000000")
}
