//! Sequences that own their caches, alone or in batches, as a service needs them.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use shapewise::models::session::{Request, Session};
//! use shapewise::models::{ModelFiles, Sampling, load_language_model};
//! use shapewise::{Precision, Result};
//!
//! let model = Arc::from(load_language_model(&ModelFiles::open("model.gguf")?, Precision::Stored)?);
//! let mut session = Session::new(model);
//! session.push(&[1, 4093, 198])?;
//! let reply = session.generate(Request::new(20, Sampling::greedy())).collect::<Result<Vec<u32>>>()?;
//! # Ok::<(), shapewise::Error>(())
//! ```

#[cfg(feature = "llguidance")]
pub use super::text::Guide;
#[cfg(feature = "tokenizers")]
pub use super::text::TextDecoder;
pub use crate::decoding::{Ending, Event, Reply, Request, Session, SessionBatch, Ticket, TokenLogprobs};
