//! Tensors in files: safetensors, NumPy's npy and npz, IDX, and GGUF. Settings in JSON or TOML are a [`Config`].
//!
//! A file's format is told from its contents, never from its name. A file is replaced whole or not at all.
//!
//! ```
//! # use shapewise::prelude::*;
//! use shapewise::io::{NamedTensors, TensorFile};
//!
//! # let path = std::env::temp_dir().join(format!("shapewise-doc-{}.safetensors", std::process::id()));
//! NamedTensors::new().with("w", &Tensor::new([[1u8, 2], [3, 4]])).save_safetensors(&path)?;
//! let w: Tensor<shape![2, 2]> = TensorFile::open(&path)?.get("w")?;
//! assert_eq!(w.to_vec()?, [1.0, 2.0, 3.0, 4.0]);
//! # std::fs::remove_file(path).unwrap();
//! # Ok::<(), Error>(())
//! ```

mod config;
mod convert;
mod detect;
mod entry;
mod file;
pub(crate) mod folder;
mod gguf;
mod idx;
#[cfg(feature = "image")]
pub(crate) mod image;
mod input;
pub(crate) mod limits;
mod member;
mod named;
mod npy;
mod npz;
mod own;
mod rearranged;
mod replace;
mod safetensors;
mod shards;
mod stored;
mod tokens;

pub use config::Config;
pub(crate) use convert::first_out_of_range;
pub use entry::Entry;
pub use file::TensorFile;
pub(crate) use gguf::Metadata as GgufMetadata;
pub use idx::find_idx;
pub(crate) use input::InputFile;
pub use named::NamedTensors;
pub use npy::save_npy;
pub(crate) use own::OwnFormat;
pub(crate) use replace::{replace, require_writable};
pub(crate) use safetensors::{CHECKSUM, PRECISIONS};
pub(crate) use shards::files_of_index;
pub(crate) use tokens::TokenReader;
pub use tokens::TokenType;

#[cfg(feature = "audio")]
pub(crate) use crate::backend::Bytes;

/// What is wrong with a file, without its name.
type Parsed<T> = Result<T, String>;
