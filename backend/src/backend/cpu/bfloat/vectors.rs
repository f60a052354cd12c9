//! The micro-kernel for vector instructions that add the products of a pair to each lane.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Kernels` states")]

use std::marker::PhantomData;

use super::BLOCK;
use crate::backend::cpu::floats::Floats;
use crate::backend::cpu::operands::Product;
use crate::backend::cpu::simd::{Simd, prefetch_far};

type Vector<D> = <<D as Dot>::Simd as Simd>::Vector;

pub(super) trait Dot {
    type Simd: Simd<Real = f32>;

    unsafe fn dot(sums: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self>;
}

/// It keeps `ROWS` by `VECTORS` vectors of sums in registers.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
unsafe fn in_tiles<D: Dot, const ROWS: usize, const VECTORS: usize>(product: &Product<f32>) {
    let &Product { rows, depth, cols, accumulate, ahead, .. } = product;
    let lanes = D::Simd::LANES;
    let (mut lines, count) = ahead.lines();
    let lines_per_tile = count.div_ceil((rows.div_ceil(ROWS) * cols.div_ceil(VECTORS * lanes)).max(1));
    for col in (0..cols).step_by(VECTORS * lanes) {
        let b = product.b.from(col / BLOCK, 0, col % BLOCK).first;
        for first in (0..rows).step_by(ROWS) {
            let a = product.a.first.from(first, 0);
            let c = product.c.from(first, col);
            lines.by_ref().take(lines_per_tile).for_each(prefetch_far);
            let mut sums = [[D::Simd::zero(); VECTORS]; ROWS];
            for k in 0..depth {
                let mut right = [D::Simd::zero(); VECTORS];
                for v in 0..VECTORS {
                    right[v] = D::Simd::load(b.at(k, 0).add(v * lanes));
                }
                for row in 0..ROWS {
                    let left = D::Simd::splat(*a.at(row, 0).add(k));
                    for v in 0..VECTORS {
                        sums[row][v] = D::dot(sums[row][v], left, right[v]);
                    }
                }
            }
            for row in 0..ROWS {
                for v in 0..VECTORS {
                    let to = c.at(row, 0).add(v * lanes);
                    let so_far = if accumulate { D::Simd::load(to) } else { D::Simd::zero() };
                    D::Simd::store(to, D::Simd::add(so_far, sums[row][v]));
                }
            }
        }
    }
}

struct Widening<S>(PhantomData<S>);

impl<S: Floats> Dot for Widening<S> {
    type Simd = S;

    #[inline(always)]
    unsafe fn dot(sums: S::Vector, a: S::Vector, b: S::Vector) -> S::Vector {
        let with_first = S::mul_add(S::shift_left(a, 16), S::shift_left(b, 16), sums);
        S::mul_add(S::high_halves(a), S::high_halves(b), with_first)
    }
}

pub(super) unsafe fn multiply<S: Floats>(product: &Product<f32>) {
    S::enable(
        #[inline(always)]
        || in_tiles::<Widening<S>, 4, 2>(product),
    );
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use half::bf16;

    use super::{Dot, Product, in_tiles};
    use crate::backend::cpu::simd::x86::Avx512;
    use crate::backend::cpu::simd::{Simd, for_each_vector};

    impl Dot for Avx512 {
        type Simd = Self;

        #[inline(always)]
        unsafe fn dot(sums: __m512, a: __m512, b: __m512) -> __m512 {
            _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    pub unsafe fn multiply(product: &Product<f32>) {
        in_tiles::<Avx512, 8, 2>(product);
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    pub unsafe fn narrow(from: *const f32, to: *mut bf16, len: usize) {
        for_each_vector::<Avx512>(
            len,
            #[inline(always)]
            |at, lanes| {
                let halves = _mm512_cvtneps_pbh(Avx512::load_first(from.add(at), lanes));
                let mask = ((1u32 << lanes) - 1) as u16;
                _mm256_mask_storeu_epi16(to.add(at).cast(), mask, transmute::<__m256bh, __m256i>(halves));
            },
        );
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod arm {
    use std::arch::aarch64::float32x4_t;
    use std::arch::asm;

    use super::{Dot, Product, in_tiles};
    use crate::backend::cpu::simd::arm::Neon;

    /// Rust's intrinsic for it is not stable.
    #[inline]
    #[target_feature(enable = "bf16")]
    unsafe fn bfdot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        asm!(
            "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
        sums
    }

    impl Dot for Neon {
        type Simd = Self;

        #[inline(always)]
        unsafe fn dot(sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            bfdot(sums, a, b)
        }
    }

    #[target_feature(enable = "bf16")]
    pub unsafe fn multiply(product: &Product<f32>) {
        in_tiles::<Neon, 4, 4>(product);
    }
}
