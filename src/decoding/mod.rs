//! The token loop: caches in pages, batches of sequences, and sampling, for any model that decodes.
//!
//! | File | Its job, and vLLM's name for it |
//! |---|---|
//! | `session`, `batch`, `generation` | what users hold |
//! | `engine` | one turn of the loop: read, sample, append |
//! | `scheduler` | which tokens go into which pass |
//! | `runner`, `pass`, `probe` | the model's compiled steps, their inputs, and what it keeps: the model runner |
//! | `pages`, `paged_cache` | who holds which page, and the tensors that the pages lie in: the block manager |
//! | `sampling`, `sampler` | choosing a token on the host, and on a device with memory of its own |

mod batch;
mod check;
mod decode;
pub mod dims;
mod engine;
mod generation;
mod model;
mod paged_cache;
mod pages;
mod pass;
mod probe;
mod request;
mod runner;
mod sampler;
mod sampling;
mod scheduler;
mod sequence;
mod session;

pub use batch::{Event, SessionBatch, Ticket};
pub use check::check_decoding;
pub use decode::Decode;
pub use generation::Generation;
pub(crate) use model::check_length;
pub use model::{HiddenStates, LanguageModel, Logits, Tokens};
pub use request::{Ending, Request};
pub use sampling::Sampling;
pub use session::Session;
