//! The attention layer and the block, against PyTorch and transformers.
