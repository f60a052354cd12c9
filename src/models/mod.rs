//! Pretrained models that load unchanged Hugging Face files, or GGUF.
//!
//! From a folder they need no feature. The features `hub`, `tokenizers`, `image` and `audio` add what lies around them, and
//! `pretrained` is all four.

#[cfg(feature = "tokenizers")]
pub mod chat;
mod companions;
pub mod decoder;
pub mod encoder;
mod fields;
mod folder;
mod gguf;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "image")]
mod image;
mod language;
mod limits;
mod llama;
mod loading;
mod mamba;
pub mod peft;
mod resnet;
mod save;
mod seq2seq;
pub mod session;
mod settings;
mod store;
pub mod t5;
#[cfg(feature = "tokenizers")]
mod text;
mod tied;
mod transformer;
pub mod vision;
pub mod whisper;

use dims::{Batch, Classes, Height, Seq, Vocab, Width};
pub use folder::ModelFiles;
pub use gpt2::Gpt2;
#[cfg(feature = "image")]
pub use image::{image_from_bytes, read_image};
pub use language::load_language_model;
pub use llama::Llama;
pub use mamba::Mamba;
pub use resnet::{Images, ResNet};
#[cfg(feature = "tokenizers")]
pub use text::Tokenizer;

#[doc(inline)]
pub use crate::decoding::dims;
pub use crate::decoding::{
    Decode, Generation, HiddenStates, LanguageModel, Logits, Sampling, Tokens, check_decoding,
};
