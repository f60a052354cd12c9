//! What one client can make the server do. `docs/server.md` lists these, and the library limits schemas and stop strings.

use std::time::Duration;

pub const BODY_BYTES: usize = 2 << 20;
pub const MESSAGES: usize = 4096;
pub const TOOLS: usize = 128;
/// `n` times the number of prompts.
pub const CHOICES: usize = 128;
pub const TOP_LOGPROBS: usize = 20;
/// In all replies to a request, with those of the likeliest tokens. Each takes up to a kilobyte as it is written.
pub const LOGPROBS: usize = 1 << 20;
pub const BIASED_TOKENS: usize = 1024;
pub const EMBEDDING_INPUTS: usize = 2048;

/// To send its body, and to take each piece of a stream.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(60);
/// For the replies that are under way when the server is told to stop.
pub const SHUTDOWN: Duration = Duration::from_secs(10);
/// Tokenizing takes a hundred times the memory of its text, so only a few do it at once.
pub const PREPARING_THREADS: usize = 4;

/// The default budget of the cache is the smaller of these.
pub const CACHE_BYTES: usize = 2 << 30;
pub const CACHE_TOKENS: usize = 1 << 17;
