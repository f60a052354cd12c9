//! How attention on tensor cores shares its work among blocks, warps and registers.

use crate::backend::gpu::driver::Abilities;
use crate::ir::DType;

/// The side of what `mma` multiplies, and so the rows of a strip.
const SIDE: usize = 16;
/// The fewest rows of a streamed tile for `wgmma`, and the features in a row of its panels.
const WGMMA_ROWS: usize = 32;
const PANEL: usize = 64;
const PANEL_ALIGNMENT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    Attend,
    OfQueries,
    /// The gradients of the keys, of the values or of both.
    OfKeys {
        keys: bool,
        values: bool,
    },
}

impl Pass {
    /// The operands of which a block keeps its own rows in shared memory.
    pub fn owned_tiles(self) -> usize {
        if self == Self::Attend { 1 } else { 2 }
    }
}

/// The parameters of `core_attention.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub uses_wgmma: bool,
    /// Those that a row has room for.
    pub features: usize,
    pub warps: usize,
    /// Of each warp.
    pub strips: usize,
    /// The rows of a streamed tile.
    pub streamed: usize,
    /// Whether the owned rows are multiplied from registers.
    pub in_registers: bool,
    /// The blocks that a multiprocessor must have registers for.
    pub resident: usize,
}

impl Tiling {
    /// For heads of `width`. With `has_options`, each score takes more registers, and with `has_documents` each row.
    pub fn new(
        abilities: Abilities,
        pass: Pass,
        width: usize,
        has_options: bool,
        has_documents: bool,
    ) -> Self {
        // A narrower head would leave half of each panel empty.
        let uses_wgmma = abilities.has_wgmma() && width > PANEL / 2;
        let features = width.next_multiple_of(if uses_wgmma { PANEL } else { SIDE });
        let fewest_rows = if uses_wgmma { WGMMA_ROWS } else { SIDE };
        // Each is about as large as it can be without spilling a register.
        let (warps, strips, streamed, in_registers, resident) = match (uses_wgmma, pass, features) {
            (true, Pass::Attend, ..=64) => (4, 1, 64, true, 4),
            (true, Pass::Attend, ..=128) => (4, 1, 64, true, 2),
            (true, Pass::Attend, _) => (8, 1, 64, false, 1),
            (true, Pass::OfQueries, ..=64) => (4, 1, 64, true, 3),
            (true, Pass::OfQueries, ..=128) => (8, 1, 64, true, 1),
            (true, Pass::OfKeys { .. }, ..=64) => (4, 1, 64, false, 3),
            (true, Pass::OfKeys { .. }, ..=128) => (8, 1, 64, false, 1),
            (true, _, _) => (8, 1, 32, false, 1),
            (false, Pass::Attend, ..=32) => (4, 1, 64, true, 4),
            (false, _, ..=32) => (4, 1, 64, true, 2),
            (false, Pass::Attend, ..=64) => (4, 2, 64, true, 1),
            (false, Pass::Attend, ..=128) => (8, 1, 64, true, 1),
            (false, Pass::OfQueries, ..=64) => (4, 2, 32, true, 1),
            (false, Pass::OfQueries, ..=128) => (8, 1, 32, true, 1),
            (false, Pass::OfKeys { .. }, ..=64) => (4, 1, 64, true, 1),
            (false, _, _) => (8, 1, 32, false, 1),
        };
        let mut tiling = Self { uses_wgmma, features, warps, strips, streamed, in_registers, resident };
        if has_options || has_documents {
            tiling.strips = 1;
        }
        if has_options {
            tiling.streamed = (streamed / 2).max(fewest_rows);
            tiling.resident = resident.min(2);
        }
        // Only GPUs without `wgmma` are ever short of it.
        while tiling.shared_bytes(pass) > abilities.max_shared_bytes() {
            if tiling.warps > 4 || tiling.streamed == fewest_rows {
                tiling.warps /= 2;
            } else {
                tiling.streamed /= 2;
            }
        }
        tiling
    }

    /// The rows of a block.
    pub fn owned(self) -> usize {
        self.warps * self.strips * SIDE
    }

    /// The size of the header's `Shared`.
    pub fn shared_bytes(self, pass: Pass) -> usize {
        let rows = self.owned() * pass.owned_tiles() + 4 * self.streamed;
        let pitch = if self.uses_wgmma { self.features } else { self.features + 8 };
        let bytes = rows * pitch * DType::BF16.size() + 2 * 3 * self.streamed * size_of::<f32>();
        if self.uses_wgmma { bytes.next_multiple_of(PANEL_ALIGNMENT) } else { bytes }
    }
}
