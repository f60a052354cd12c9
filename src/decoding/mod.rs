//! The token loop: caches in pages, batches of sequences, and sampling, for any model that decodes.
//!
//! | File | Its job, and vLLM's name for it |
//! |---|---|
//! | `session`, `batch`, `generation` | what users hold |
//! | `request`, `reply` | what they ask for, and what they get |
//! | `engine`, `turn` | a model with its cache, and one turn of the loop: read, sample, append |
//! | `job`, `stops` | a request under way, with its text and its guide: the output processor |
//! | `queue`, `scheduler` | which requests run, and which tokens go into which pass |
//! | `runner`, `pass`, `probe` | the model's compiled steps, their inputs, and what it keeps: the model runner |
//! | `pages`, `paged_cache` | who holds which page, and the tensors that the pages lie in: the block manager |
//! | `prefixes` | the pages that later requests may share: automatic prefix caching |
//! | `sampling`, `penalties`, `draw`, `logits` | choosing a token on the host |
//! | `sampler` | choosing one on a device with memory of its own |

mod batch;
mod check;
mod decode;
pub mod dims;
mod draw;
mod engine;
mod generation;
mod job;
mod logits;
mod model;
mod paged_cache;
mod pages;
mod pass;
mod penalties;
mod prefixes;
mod probe;
mod queue;
mod reply;
mod request;
mod runner;
mod sampler;
mod sampling;
mod scheduler;
mod sequence;
mod session;
mod stops;
mod turn;

pub use batch::{Event, SessionBatch, Ticket};
pub use check::check_decoding;
pub use decode::Decode;
pub use generation::Generation;
pub(crate) use model::check_length;
pub use model::{HiddenStates, LanguageModel, Logits, Tokens};
pub use reply::{Ending, Reply, TokenLogprobs};
#[cfg(feature = "llguidance")]
pub(crate) use request::Constraint;
#[cfg(feature = "tokenizers")]
pub(crate) use request::Detokenizer;
pub use request::Request;
pub use sampling::Sampling;
pub use session::Session;
