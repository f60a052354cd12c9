//! What the layers above a device need to know about it. Each backend states its own.

use super::{Composite, DType};

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Whether to simplify and fuse.
    pub optimize: bool,
    /// Whether it has a kernel for an op whose first input is of this type. Any other is replaced by its definition.
    pub has_kernel: fn(&Composite, DType) -> bool,
    /// Whether its matrix product takes 16-bit floats on either side, and its convolutions take and give bf16. Otherwise lowering
    /// widens them.
    pub half_products: bool,
    /// Whether its products and its attention take operands that are all bf16. Attention then gives bf16 too, and a product
    /// that only its epilogue reads needs no memory.
    pub bf16_kernels: bool,
    /// Whether each kernel costs a launch, which independent neighbours can share.
    pub shares_launches: bool,
    /// Whether its convolutions and pools keep the channels of a position together. Otherwise images are row-major.
    pub channels_last: bool,
    /// Whether the same goes for the filters of its convolutions, and for their gradient.
    pub filters_last: bool,
    /// Whether the host must copy a value to read it.
    pub has_own_memory: bool,
    pub steps: Steps,
    pub costs: Costs,
}

/// The sizes of the steps in which a language model is to read and decode.
#[derive(Clone, Copy, Debug)]
pub struct Steps {
    /// The numbers of tokens that get a plan, in order. A step is padded to the next.
    pub tokens: &'static [usize],
    /// Padding a step by more tokens than this costs more than leaving some to the next step.
    pub max_padding: usize,
    /// A longer prompt gets a pass to itself, in which its attention is a matmul.
    pub max_shared_prompt: usize,
    /// The most rows whose logits are computed at once. It is one of `tokens`.
    pub max_logit_rows: usize,
    /// A pass of up to so many single tokens ends in the head, since logits that nobody wants then cost less than a second plan.
    pub max_rows_with_head: usize,
}

/// What fusion weighs. Arithmetic is counted as by `Elementwise::cost`.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// What it costs to store a value and load it again soon, and to do so after a heavy kernel.
    pub cache_trip: usize,
    pub memory_trip: usize,
    /// Limits on one loop, past which it would run out of registers or of memory streams.
    pub max_steps: usize,
    pub max_arrays: usize,
    pub max_accumulators: usize,
    /// The longest row on which several loops take turns.
    pub max_row: usize,
    /// Whether a loop takes the time of the bytes that it moves, so that fewer of those are worth more arithmetic.
    pub is_memory_bound: bool,
}

impl Target {
    /// With primitives alone, each run by itself.
    pub fn unfused(self) -> Self {
        Self { optimize: false, has_kernel: |_, _| false, channels_last: false, ..self }
    }
}
