//! The Llama family.

/// [`CausalLm`](super::decoder::CausalLm), under the name of its best-known family.
pub type Llama = super::decoder::CausalLm;
