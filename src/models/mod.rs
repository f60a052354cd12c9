//! Pretrained models that load unchanged Hugging Face files: GPT-2, the Llama family, Mamba and ResNet.
//!
//! From a folder they need no feature. The hub, tokenizers and image files need the feature `pretrained`.

mod decode;
pub mod dims;
mod fields;
mod folder;
mod generation;
mod gpt2;
#[cfg(feature = "pretrained")]
mod hub;
#[cfg(feature = "pretrained")]
mod image;
mod language;
mod limits;
mod llama;
mod mamba;
mod resnet;
mod rope;
mod sampling;
#[cfg(feature = "pretrained")]
mod text;

pub use decode::Decode;
use dims::{Batch, Classes, Height, Seq, Vocab, Width};
pub use folder::ModelFiles;
pub use generation::Generation;
pub use gpt2::Gpt2;
#[cfg(feature = "pretrained")]
pub use image::read_image;
pub use language::{LanguageModel, Logits, Tokens, load_language_model};
pub use llama::Llama;
pub use mamba::Mamba;
pub use resnet::{Images, ResNet};
pub use sampling::Sampling;
#[cfg(feature = "pretrained")]
pub use text::Tokenizer;
