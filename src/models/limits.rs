//! How large a model's config may say that it is. Each limit is many times that of any real model, and `docs/models.md`
//! lists them.

pub(super) const LAYERS: usize = 1024;
/// Tokens or classes.
pub(super) const OUTPUTS: usize = 1 << 24;
pub(super) const HIDDEN_SIZE: usize = 1 << 18;
/// The features within an MLP or a mixer.
pub(super) const INTERMEDIATE_SIZE: usize = 1 << 20;
pub(super) const HEADS: usize = 4096;
pub(super) const EXPERTS: usize = 4096;
pub(super) const HEAD_DIM: usize = 1 << 14;
/// Of each of Mamba's channels.
pub(super) const STATE_SIZE: usize = 1 << 14;
/// Of Whisper's encoder or decoder.
pub(super) const LEARNED_POSITIONS: usize = 1 << 14;
/// The furthest that T5's biases tell apart.
pub(super) const RELATIVE_DISTANCE: usize = 1 << 20;
/// Of a ResNet's stem or stage.
pub(super) const CHANNELS: usize = 1 << 18;
pub(super) const CONTEXT: usize = 1 << 31;
pub(super) const KERNEL: usize = 1024;
pub(super) const IMAGE_SIDE: usize = 1 << 14;
/// Of each file of a tokenizer.
#[cfg(feature = "tokenizers")]
pub(super) const TOKENIZER_MIB: usize = 256;
