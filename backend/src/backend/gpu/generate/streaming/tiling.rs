//! How the warps of a block share a product, and how far ahead they request its weights. The figures follow a prototype on an H100.

use super::{Format, HEADER, Product, RUN};
use crate::backend::gpu::cost::Unit;
use crate::backend::gpu::generate::{Generator, THREADS};

pub(in crate::backend::gpu::generate) const MAX_TOKENS: usize = 64;
/// The rows of weights that one `mma` takes.
pub(in crate::backend::gpu::generate) const STRIP: usize = 16;
/// The values of a row that a warp copies at once, if they are in blocks.
const STAGED: usize = 256;
/// Of the sums in shared memory, as `streaming.cuh` has it.
const SUMS_PITCH: usize = 20;
/// What every GPU with tensor cores has for a block. Two such blocks fit a multiprocessor of an H100.
const MAX_SHARED_BYTES: usize = 96 << 10;
/// With fewer blocks than this, each must have more warps to keep the memory busy.
const FEW_BLOCKS: usize = 200;

#[derive(Clone, Copy)]
pub(in crate::backend::gpu::generate) struct Tiling {
    pub tokens: usize,
    pub warps: usize,
    /// The warps that share the depth of the same strips.
    pub sharers: usize,
    /// Those of each warp.
    pub strips: usize,
    /// The turns of weights that are on their way at once.
    held: usize,
    /// The shared memory of each warp, for its blocks and then for its sums.
    room_bytes: usize,
}

impl Tiling {
    /// For `tokens` of the product, whose warps each take `strips`.
    pub fn new(product: &Product, tokens: usize, strips: usize, blocks: usize) -> Self {
        let depth = product.depth();
        let turns = match product.format {
            Format::Floats(_) => depth / RUN,
            Format::Blocks(_) => depth.div_ceil(STAGED),
        };
        let is_deep = blocks < FEW_BLOCKS && depth >= 16 * STAGED && strips == 1;
        let warps = if is_deep { 2 * THREADS / 32 } else { THREADS / 32 };
        let sharers = depth.div_ceil(STAGED).next_power_of_two().min(warps);
        let own = turns.div_ceil(sharers);
        let sums_bytes = strips * tokens * SUMS_PITCH * size_of::<f32>();
        let (held, staged_bytes) = match product.format {
            Format::Floats(dtype) => {
                let of_a_turn = strips * 4 * dtype.size();
                // Were all turns requested at once, the compiler would load all their inputs at once too.
                let has_many_inputs = tokens > 8 && own * of_a_turn <= 64;
                let registers = if strips * tokens > MAX_TOKENS || has_many_inputs { 32 } else { 64 };
                ((registers / of_a_turn).clamp(1, own), 0)
            }
            Format::Blocks(encoding) => {
                let turn_bytes = STAGED / encoding.values * encoding.bytes;
                let is_aligned = [turn_bytes, depth / encoding.values * encoding.bytes]
                    .iter()
                    .all(|bytes| bytes % 16 == 0);
                let max_skew = if is_aligned { 0 } else { 14 + encoding.bytes % 2 };
                let pitch = ((turn_bytes + max_skew).div_ceil(16) | 1) * 16;
                let bytes = strips * STRIP * pitch;
                let held = (MAX_SHARED_BYTES / (warps * bytes)).clamp(1, own);
                // The word after the last block is read too.
                (held, held * bytes + 16)
            }
        };
        Self { tokens, warps, sharers, strips, held, room_bytes: sums_bytes.max(staged_bytes) }
    }

    /// The sets of sharers in a block.
    pub fn groups(self) -> usize {
        self.warps / self.sharers
    }

    /// The blocks that a multiprocessor should have registers for.
    fn resident(self, format: Format) -> usize {
        let weights = match format {
            Format::Floats(dtype) => self.held * self.strips * 4 * dtype.size(),
            Format::Blocks(_) => 16 * self.strips,
        };
        let registers = 48 + weights + self.strips * self.tokens.next_multiple_of(8) * 3 / 4;
        ((64 << 10) / (self.warps * 32 * registers)).clamp(1, 4)
    }
}

impl Generator<'_> {
    /// Makes the current job one that streams. Returns a statement that declares its `stream`.
    pub(in crate::backend::gpu::generate) fn stream(&mut self, product: &Product, tiling: Tiling) -> String {
        let Tiling { tokens, warps, sharers, strips, held, room_bytes } = tiling;
        self.include(&HEADER);
        let weights = match product.format {
            Format::Floats(dtype) => format!("FloatWeights<{dtype}"),
            Format::Blocks(encoding) => format!("BlockWeights<{}", self.format(encoding)),
        };
        // The rooms come first.
        self.share(warps * room_bytes);
        self.function.alone_with = (warps * 32 != THREADS).then_some(warps * 32);
        self.function.resident = Some(tiling.resident(product.format));
        self.function.unit = Unit::Half;
        let depth = product.depth();
        format!(
            "typedef {weights}, {depth}, {strips}, {held}> Weights;\n\
             Stream<Weights, {tokens}, {depth}, {strips}, {sharers}, {held}, {room_bytes}> stream;\n"
        )
    }
}
