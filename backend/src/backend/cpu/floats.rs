//! Vectors of f32 with what a softmax and pairs of bf16 need beyond `Simd`.

#![allow(unsafe_op_in_unsafe_fn, reason = "every method has the one requirement that `Simd` states")]

use std::marker::PhantomData;

use super::math::{self, Machine, Micro};
use super::simd::{Arrays, MOST_LANES, Simd};

pub(super) trait Floats: Simd<Real = f32> + Sized {
    const HAS_FMA: bool = true;

    /// Like `min`, it gives `b` if either is NaN.
    #[inline(always)]
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [a, b] = [lanes::<Self>(a), lanes::<Self>(b)];
        Self::load_each(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] })
    }

    #[inline(always)]
    unsafe fn min(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        let [a, b] = [lanes::<Self>(a), lanes::<Self>(b)];
        Self::load_each(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
    }

    /// Of the bits of each lane.
    #[inline(always)]
    unsafe fn shift_left(a: Self::Vector, by: u8) -> Self::Vector {
        let a = lanes::<Self>(a);
        Self::load_each(|lane| f32::from_bits(a[lane].to_bits() << by))
    }

    /// With zeros for the low 16 bits of each lane.
    #[inline(always)]
    unsafe fn high_halves(a: Self::Vector) -> Self::Vector {
        let a = lanes::<Self>(a);
        Self::load_each(|lane| f32::from_bits(a[lane].to_bits() & 0xffff_0000))
    }

    /// Of lanes that are not NaN.
    #[inline(always)]
    unsafe fn largest(a: Self::Vector) -> f32 {
        lanes::<Self>(a)[..Self::LANES].iter().fold(f32::NEG_INFINITY, |a, &b| if a > b { a } else { b })
    }

    #[inline(always)]
    unsafe fn total(a: Self::Vector) -> f32 {
        Self::horizontal_sums([a; 4])[0]
    }

    #[inline(always)]
    unsafe fn exp(a: Self::Vector) -> Self::Vector {
        math::exp(&mut Vectors::<Self>(PhantomData), a)
    }
}

#[inline(always)]
unsafe fn lanes<S: Floats>(vector: S::Vector) -> [f32; MOST_LANES] {
    let mut lanes = [0.0; MOST_LANES];
    S::store(lanes.as_mut_ptr(), vector);
    lanes
}

/// The instructions of `exp`. One is made only where the CPU has those of `S`.
struct Vectors<S>(PhantomData<S>);

impl<S: Floats> Machine for Vectors<S> {
    type Value = S::Vector;

    #[inline(always)]
    fn bits(&mut self, bits: u32) -> S::Vector {
        // SAFETY: see the type.
        unsafe { S::splat(f32::from_bits(bits)) }
    }

    #[inline(always)]
    fn apply(&mut self, op: Micro, [a, b, c]: [S::Vector; 3]) -> S::Vector {
        // SAFETY: see the type.
        unsafe {
            match op {
                Micro::Sub => S::sub(a, b),
                Micro::Mul => S::mul(a, b),
                Micro::MulAdd => S::mul_add(a, b, c),
                Micro::Min => S::min(a, b),
                Micro::Max => S::max(a, b),
                Micro::ShiftLeft(by) => S::shift_left(a, by),
                _ => unreachable!("`exp` has no {op:?}"),
            }
        }
    }
}

impl Floats for Arrays<f32, 4, false> {
    const HAS_FMA: bool = false;
}

#[cfg(target_arch = "aarch64")]
impl Floats for super::simd::arm::Neon {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Floats;
    use crate::backend::cpu::simd::x86::{Avx2, Avx512};

    macro_rules! intrinsics {
        ($vector:ty, $prefix:ident, $ints:ident) => {
            paste::paste! {
                #[inline(always)]
                unsafe fn max(a: $vector, b: $vector) -> $vector {
                    [<$prefix _max_ps>](a, b)
                }

                #[inline(always)]
                unsafe fn min(a: $vector, b: $vector) -> $vector {
                    [<$prefix _min_ps>](a, b)
                }

                #[inline(always)]
                unsafe fn high_halves(a: $vector) -> $vector {
                    let bits = [<$prefix _castps_ $ints>](a);
                    [<$prefix _cast $ints _ps>]([<$prefix _and_ $ints>](bits, [<$prefix _set1_epi32>](-1 << 16)))
                }

                #[inline(always)]
                unsafe fn shift_left(a: $vector, by: u8) -> $vector {
                    let bits = [<$prefix _castps_ $ints>](a);
                    [<$prefix _cast $ints _ps>]([<$prefix _sll_epi32>](bits, _mm_cvtsi32_si128(by.into())))
                }
            }
        };
    }

    impl Floats for Avx2 {
        intrinsics!(__m256, _mm256, si256);
    }

    impl Floats for Avx512 {
        intrinsics!(__m512, _mm512, si512);

        #[inline(always)]
        unsafe fn largest(a: __m512) -> f32 {
            _mm512_reduce_max_ps(a)
        }
    }
}
