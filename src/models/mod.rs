//! Pretrained models that load unchanged Hugging Face files: GPT-2, the Llama family, Mamba and ResNet.
//!
//! From a folder they need no feature. The hub, tokenizers and image files need the feature `pretrained`.

mod folder;
mod generation;
mod gpt2;
#[cfg(feature = "pretrained")]
mod hub;
#[cfg(feature = "pretrained")]
mod image;
mod language;
mod llama;
mod mamba;
mod resnet;
mod sampling;
#[cfg(feature = "pretrained")]
mod text;

pub use folder::ModelFiles;
pub use generation::Generation;
pub use gpt2::Gpt2;
#[cfg(feature = "pretrained")]
pub use image::read_image;
pub use language::{Decode, LanguageModel, Logits, Tokens, load_language_model};
pub use llama::Llama;
pub use mamba::Mamba;
pub use resnet::{Images, ResNet};
pub use sampling::Sampling;
#[cfg(feature = "pretrained")]
pub use text::Tokenizer;

crate::dim!(
    /// The sequences or images that a model takes at once.
    pub Batch,
    /// The positions of a sequence.
    pub Seq,
    /// The tokens that a model knows.
    pub Vocab,
    /// The rows of an image.
    pub Height,
    /// The columns of an image.
    pub Width,
    /// What a classifier tells apart.
    pub Classes,
);
