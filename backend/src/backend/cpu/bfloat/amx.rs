//! Intel's matrix unit. Four of its tiles hold a block of sums, and two each operand.
//!
//! It is written in assembly, since Rust's intrinsics for it are not stable.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::BLOCK;
use crate::backend::cpu::operands::{LINE_BYTES, Product};
use crate::backend::cpu::simd::prefetch_far;

/// The rows of a tile, and the words in each.
const SIDE: usize = BLOCK / 2;

/// Linux wants to be asked first, since the tiles make each signal's frame larger.
pub(super) fn is_available() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
            // SAFETY: the call takes two numbers, and touches none of our memory.
            && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
    });
    *IS_AVAILABLE
}

/// While it lives, all eight tiles of this thread have their full size.
pub(super) struct Tiles(());

impl Tiles {
    /// # Safety
    /// The unit `is_available`.
    pub unsafe fn configure() -> Self {
        #[repr(C, align(64))]
        struct Configuration {
            palette: u8,
            reserved: [u8; 15],
            row_bytes: [[u16; 8]; 2],
            rows: [[u8; 8]; 2],
        }
        static FULL: Configuration = Configuration {
            palette: 1,
            reserved: [0; 15],
            row_bytes: [[LINE_BYTES as u16; 8], [0; 8]],
            rows: [[SIDE as u8; 8], [0; 8]],
        };
        // SAFETY: the caller's, and the configuration is a valid one.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const FULL, options(nostack, readonly, preserves_flags))
        };
        Self(())
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: they were configured, so the unit is available. Released, they cost a context switch nothing.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

/// `tile!("instruction", matrix, row, col)`, where `{0}` and `{1}` stand for the address and the stride.
macro_rules! tile {
    ($instruction:literal, $matrix:expr, $row:expr, $col:expr) => {
        asm!(
            $instruction,
            in(reg) $matrix.at($row, $col),
            in(reg) $matrix.row_stride * size_of::<f32>() as isize,
            options(nostack, preserves_flags),
        )
    };
}

/// # Safety
/// See `Kernels`. `Tiles` are configured. The compiler never uses them, so they keep their values between statements.
pub(super) unsafe fn multiply(product: &Product<f32>) {
    let &Product { rows, depth, cols, accumulate, ahead, .. } = product;
    let steps = rows.div_ceil(BLOCK) * cols.div_ceil(BLOCK) * depth.div_ceil(SIDE);
    let (mut lines, count) = ahead.lines();
    let lines_per_step = count.div_ceil(steps.max(1));
    for row in (0..rows).step_by(BLOCK) {
        let a = product.a.first.from(row, 0);
        for panel in 0..cols.div_ceil(BLOCK) {
            let b = product.b.from(panel, 0, 0).first;
            let c = product.c.from(row, panel * BLOCK);
            // SAFETY: each tile lies within the whole blocks of its matrix.
            unsafe {
                if accumulate {
                    tile!("tileloadd tmm0, [{0} + {1}]", c, 0, 0);
                    tile!("tileloadd tmm1, [{0} + {1}]", c, 0, SIDE);
                    tile!("tileloadd tmm2, [{0} + {1}]", c, SIDE, 0);
                    tile!("tileloadd tmm3, [{0} + {1}]", c, SIDE, SIDE);
                } else {
                    asm!(
                        "tilezero tmm0",
                        "tilezero tmm1",
                        "tilezero tmm2",
                        "tilezero tmm3",
                        options(nostack, nomem)
                    );
                }
                for k in (0..depth).step_by(SIDE) {
                    tile!("tileloadd tmm4, [{0} + {1}]", a, 0, k);
                    // With this hint, the panels do not push the strip out of the first-level cache.
                    tile!("tileloaddt1 tmm6, [{0} + {1}]\n tdpbf16ps tmm0, tmm4, tmm6", b, k, 0);
                    tile!("tileloaddt1 tmm7, [{0} + {1}]\n tdpbf16ps tmm1, tmm4, tmm7", b, k, SIDE);
                    tile!(
                        "tileloadd tmm5, [{0} + {1}]\n tdpbf16ps tmm2, tmm5, tmm6\n tdpbf16ps tmm3, tmm5, tmm7",
                        a,
                        SIDE,
                        k
                    );
                    lines.by_ref().take(lines_per_step).for_each(prefetch_far);
                }
                tile!("tilestored [{0} + {1}], tmm0", c, 0, 0);
                tile!("tilestored [{0} + {1}], tmm1", c, 0, SIDE);
                tile!("tilestored [{0} + {1}], tmm2", c, SIDE, 0);
                tile!("tilestored [{0} + {1}], tmm3", c, SIDE, SIDE);
            }
        }
    }
}
