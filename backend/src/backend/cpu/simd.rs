//! The few vector instructions that the hand-written kernels are written in, for each instruction set.

#![allow(unsafe_op_in_unsafe_fn, reason = "every method has the one requirement that `Simd` states")]

use std::ops::{Add, Mul, Sub};

use half::{bf16, f16};

/// A multiple of the lanes of any vector.
pub(in crate::backend) const MOST_LANES: usize = 16;

/// A type that matrices are multiplied in.
pub(in crate::backend) trait Real:
    Copy
    + Default
    + From<f32>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Send
    + Sync
    + 'static
{
    fn fused(self, factor: Self, term: Self) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn fused(self, factor: Self, term: Self) -> Self {
        self.mul_add(factor, term)
    }
}

impl Real for f64 {
    #[inline(always)]
    fn fused(self, factor: Self, term: Self) -> Self {
        self.mul_add(factor, term)
    }
}

/// Evaluates `$body` with `$S` standing for the vectors of f32 that `$isa` has.
macro_rules! with_simd {
    ($isa:expr, $S:ident => $body:expr) => {
        match $isa.set() {
            #[cfg(target_arch = "x86_64")]
            $crate::backend::InstructionSet::Avx512 => {
                type $S = $crate::backend::cpu::simd::x86::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::InstructionSet::Avx2 => {
                type $S = $crate::backend::cpu::simd::x86::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::backend::InstructionSet::Neon => {
                type $S = $crate::backend::cpu::simd::arm::Neon;
                $body
            }
            _ => {
                type $S = $crate::backend::cpu::simd::Arrays<f32, 4, false>;
                $body
            }
        }
    };
}
pub(super) use with_simd;

/// Calls `visit(first, lanes)` on each vector of `len` elements. Mark it `#[inline(always)]`, so that only the last call
/// pays for having fewer lanes.
#[inline(always)]
pub(super) fn for_each_vector<S: Simd>(len: usize, mut visit: impl FnMut(usize, usize)) {
    let mut first = 0;
    while first + S::LANES <= len {
        visit(first, S::LANES);
        first += S::LANES;
    }
    if first < len {
        visit(first, len - first);
    }
}

/// The side of the square that `Simd::transpose` turns.
pub(super) const SQUARE: usize = 8;

/// Every method requires a CPU with the instruction set, and pointers to as many elements as it moves.
pub(in crate::backend) trait Simd {
    type Real: Real;
    type Vector: Copy;
    const LANES: usize;
    /// The width of the micro-kernel in vectors: as many as leave registers for the operands.
    const VECTORS: usize;

    /// Runs `work` compiled for the instruction set.
    #[inline(always)]
    unsafe fn enable(work: impl FnOnce()) {
        work();
    }
    unsafe fn splat(value: Self::Real) -> Self::Vector;
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn sub(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    #[inline(always)]
    unsafe fn zero() -> Self::Vector {
        Self::splat(Self::Real::default())
    }

    /// Reads only the first `lanes`, and gives zeros in the others.
    #[inline(always)]
    unsafe fn load_first(from: *const Self::Real, lanes: usize) -> Self::Vector {
        if lanes == Self::LANES { Self::load(from) } else { Self::load_partial(from, lanes) }
    }

    /// Writes only the first `lanes`.
    #[inline(always)]
    unsafe fn store_first(to: *mut Self::Real, vector: Self::Vector, lanes: usize) {
        if lanes == Self::LANES { Self::store(to, vector) } else { Self::store_partial(to, vector, lanes) }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const Self::Real, lanes: usize) -> Self::Vector {
        let mut all = [Self::Real::default(); MOST_LANES];
        for (lane, value) in all[..Self::LANES].iter_mut().enumerate() {
            if lane < lanes {
                *value = *from.add(lane);
            }
        }
        Self::load(all.as_ptr())
    }

    #[inline(always)]
    unsafe fn store_partial(to: *mut Self::Real, vector: Self::Vector, lanes: usize) {
        let mut all = [Self::Real::default(); MOST_LANES];
        Self::store(all.as_mut_ptr(), vector);
        for (lane, &value) in all[..Self::LANES].iter().enumerate() {
            if lane < lanes {
                to.add(lane).write(value);
            }
        }
    }

    #[inline(always)]
    unsafe fn load(from: *const Self::Real) -> Self::Vector {
        from.cast::<Self::Vector>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self::Vector {
        Self::load_each(|lane| f32::from_bits(u32::from((*from.add(lane)).to_bits()) << 16))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self::Vector {
        Self::load_each(|lane| (*from.add(lane)).to_f32())
    }

    #[inline(always)]
    unsafe fn load_each(value: impl Fn(usize) -> f32) -> Self::Vector {
        let mut lanes = [Self::Real::default(); MOST_LANES];
        (0..Self::LANES).for_each(|lane| lanes[lane] = value(lane).into());
        Self::load(lanes.as_ptr())
    }

    /// Cuts the lanes into groups of `size`, a power of two, and gives each lane the value of its group's `member`.
    #[inline(always)]
    unsafe fn broadcast_in_groups(vector: Self::Vector, size: usize, member: usize) -> Self::Vector {
        let mut lanes = [Self::Real::default(); MOST_LANES];
        Self::store(lanes.as_mut_ptr(), vector);
        let chosen: [_; MOST_LANES] =
            std::array::from_fn(|lane| lanes[(lane & !(size - 1) | member) % MOST_LANES]);
        Self::load(chosen.as_ptr())
    }

    /// The sum of the lanes of each.
    #[inline(always)]
    unsafe fn horizontal_sums(vectors: [Self::Vector; 4]) -> [Self::Real; 4] {
        let mut lanes = [[Self::Real::default(); MOST_LANES]; 4];
        (0..4).for_each(|i| Self::store(lanes[i].as_mut_ptr(), vectors[i]));
        lanes.map(|lanes| lanes[1..Self::LANES].iter().fold(lanes[0], |sum, &lane| sum + lane))
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self::Real, vector: Self::Vector) {
        to.cast::<Self::Vector>().write_unaligned(vector);
    }

    #[inline(always)]
    unsafe fn transpose(from: *const Self::Real, from_stride: isize, to: *mut Self::Real, to_stride: usize) {
        for row in 0..SQUARE {
            for col in 0..SQUARE {
                to.add(col * to_stride + row).write(*from.offset(row as isize * from_stride).add(col));
            }
        }
    }
}

/// A type that an operand can lie in, which is widened to that of the sums as it is loaded.
pub(super) trait Packed<S: Simd>: Copy {
    unsafe fn load(from: *const Self) -> S::Vector;
    fn to_real(self) -> S::Real;
}

/// The type of the sums itself.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Wide<T>(T);

macro_rules! packed {
    ($($type:ty: $load:ident, |$value:ident| $widen:expr;)*) => {$(
        impl<S: Simd> Packed<S> for $type {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> S::Vector {
                S::$load(from.cast())
            }

            #[inline(always)]
            fn to_real(self) -> S::Real {
                let $value = self;
                $widen
            }
        }
    )*};
}
packed! {
    Wide<S::Real>: load, |value| value.0;
    bf16: load_bf16, |value| value.to_f32().into();
    f16: load_f16, |value| value.to_f32().into();
}

macro_rules! prefetches {
    ($($(#[$doc:meta])* $name:ident $hint:ident)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(in crate::backend) fn $name<T>(address: *const T) {
            // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$hint }>(address.cast());
            }
            #[cfg(not(target_arch = "x86_64"))]
            let _ = address;
        }
    )*};
}
prefetches! {
    /// Asks for a cache line that is about to be used. Any address will do.
    prefetch _MM_HINT_T0
    /// The same into the second-level cache, for a line that is needed later.
    prefetch_far _MM_HINT_T1
}

/// Arrays that the compiler vectorizes: with AVX2 and FMA if `WIDE`, else with what every CPU has.
pub(in crate::backend) struct Arrays<T, const LANES: usize, const WIDE: bool>(T);

impl<T: Real, const LANES: usize, const WIDE: bool> Simd for Arrays<T, LANES, WIDE> {
    type Real = T;
    type Vector = [T; LANES];
    const LANES: usize = LANES;
    const VECTORS: usize = 2;

    #[inline(always)]
    unsafe fn enable(work: impl FnOnce()) {
        #[cfg(target_arch = "x86_64")]
        if WIDE {
            return crate::backend::cpu::isa::with_avx2(work);
        }
        work();
    }

    #[inline(always)]
    unsafe fn splat(value: T) -> [T; LANES] {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn add(mut a: [T; LANES], b: [T; LANES]) -> [T; LANES] {
        for i in 0..LANES {
            a[i] = a[i] + b[i];
        }
        a
    }

    #[inline(always)]
    unsafe fn sub(mut a: [T; LANES], b: [T; LANES]) -> [T; LANES] {
        for i in 0..LANES {
            a[i] = a[i] - b[i];
        }
        a
    }

    #[inline(always)]
    unsafe fn mul(mut a: [T; LANES], b: [T; LANES]) -> [T; LANES] {
        for i in 0..LANES {
            a[i] = a[i] * b[i];
        }
        a
    }

    #[inline(always)]
    unsafe fn mul_add(a: [T; LANES], b: [T; LANES], mut c: [T; LANES]) -> [T; LANES] {
        for i in 0..LANES {
            c[i] = if WIDE { a[i].fused(b[i], c[i]) } else { a[i] * b[i] + c[i] };
        }
        c
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($vector:ty, $lanes:literal x $vectors:literal, $splat:ident, $($name:ident $intrinsic:ident),*; |$a:ident, $b:ident, $c:ident| $mul_add:expr) => {
        type Real = f32;
        type Vector = $vector;
        const LANES: usize = $lanes;
        const VECTORS: usize = $vectors;

        #[inline(always)]
        unsafe fn splat(value: f32) -> $vector {
            $splat(value)
        }

        $(#[inline(always)]
        unsafe fn $name(a: $vector, b: $vector) -> $vector {
            $intrinsic(a, b)
        })*

        #[inline(always)]
        unsafe fn mul_add($a: $vector, $b: $vector, $c: $vector) -> $vector {
            $mul_add
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(in crate::backend) mod x86 {
    use std::arch::x86_64::*;

    use super::{Simd, bf16, f16};
    use crate::backend::cpu::isa::{with_avx2, with_avx512};

    pub struct Avx2;

    impl Avx2 {
        #[inline(always)]
        unsafe fn mask(lanes: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(lanes as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }

    impl Simd for Avx2 {
        intrinsics!(__m256, 8 x 2, _mm256_set1_ps, add _mm256_add_ps, sub _mm256_sub_ps, mul _mm256_mul_ps; |a, b, c| _mm256_fmadd_ps(a, b, c));

        #[inline(always)]
        unsafe fn enable(work: impl FnOnce()) {
            with_avx2(work);
        }

        #[inline(always)]
        unsafe fn broadcast_in_groups(vector: __m256, size: usize, member: usize) -> __m256 {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let firsts = _mm256_andnot_si256(_mm256_set1_epi32(size as i32 - 1), lanes);
            _mm256_permutevar8x32_ps(vector, _mm256_or_si256(firsts, _mm256_set1_epi32(member as i32)))
        }

        #[inline(always)]
        unsafe fn load_partial(from: *const f32, lanes: usize) -> __m256 {
            _mm256_maskload_ps(from, Self::mask(lanes))
        }

        #[inline(always)]
        unsafe fn store_partial(to: *mut f32, vector: __m256, lanes: usize) {
            _mm256_maskstore_ps(to, Self::mask(lanes), vector);
        }

        #[inline(always)]
        unsafe fn load_bf16(from: *const bf16) -> __m256 {
            // One shuffle, from both halves of the register holding all eight. An index below 0 gives zeros.
            let order = _mm256_setr_epi16(
                -1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, -1, 0x908, -1, 0xb0a, -1, 0xd0c, -1, 0xf0e,
            );
            _mm256_castsi256_ps(_mm256_shuffle_epi8(
                _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast())),
                order,
            ))
        }

        #[inline(always)]
        unsafe fn load_f16(from: *const f16) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
        }

        #[inline(always)]
        unsafe fn horizontal_sums([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            std::mem::transmute(_mm_add_ps(
                _mm256_castps256_ps128(halves),
                _mm256_extractf128_ps::<1>(halves),
            ))
        }

        /// Rows `i` and `i + 4` are loaded into the halves of one register, so no shuffle crosses them.
        #[inline(always)]
        unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: usize) {
            for half in [0, 4] {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in (0..).zip(&mut rows) {
                    *row = _mm256_loadu2_m128(
                        from.offset((i + 4) * from_stride).add(half),
                        from.offset(i * from_stride).add(half),
                    );
                }
                let low_01 = _mm256_unpacklo_ps(rows[0], rows[1]);
                let high_01 = _mm256_unpackhi_ps(rows[0], rows[1]);
                let low_23 = _mm256_unpacklo_ps(rows[2], rows[3]);
                let high_23 = _mm256_unpackhi_ps(rows[2], rows[3]);
                Self::store(to.add(half * to_stride), _mm256_shuffle_ps::<0x44>(low_01, low_23));
                Self::store(to.add((half + 1) * to_stride), _mm256_shuffle_ps::<0xee>(low_01, low_23));
                Self::store(to.add((half + 2) * to_stride), _mm256_shuffle_ps::<0x44>(high_01, high_23));
                Self::store(to.add((half + 3) * to_stride), _mm256_shuffle_ps::<0xee>(high_01, high_23));
            }
        }
    }

    pub struct Avx512;

    impl Simd for Avx512 {
        intrinsics!(__m512, 16 x 4, _mm512_set1_ps, add _mm512_add_ps, sub _mm512_sub_ps, mul _mm512_mul_ps; |a, b, c| _mm512_fmadd_ps(a, b, c));

        #[inline(always)]
        unsafe fn enable(work: impl FnOnce()) {
            with_avx512(work);
        }

        #[inline(always)]
        unsafe fn broadcast_in_groups(vector: __m512, size: usize, member: usize) -> __m512 {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let firsts = _mm512_andnot_si512(_mm512_set1_epi32(size as i32 - 1), lanes);
            _mm512_permutexvar_ps(_mm512_or_si512(firsts, _mm512_set1_epi32(member as i32)), vector)
        }

        #[inline(always)]
        unsafe fn load_partial(from: *const f32, lanes: usize) -> __m512 {
            _mm512_maskz_loadu_ps(((1u32 << lanes) - 1) as u16, from)
        }

        #[inline(always)]
        unsafe fn store_partial(to: *mut f32, vector: __m512, lanes: usize) {
            _mm512_mask_storeu_ps(to, ((1u32 << lanes) - 1) as u16, vector);
        }

        #[inline(always)]
        unsafe fn load_bf16(from: *const bf16) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from.cast(),
            ))))
        }

        #[inline(always)]
        unsafe fn load_f16(from: *const f16) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
        }

        #[inline(always)]
        unsafe fn horizontal_sums([a, b, c, d]: [__m512; 4]) -> [f32; 4] {
            [
                _mm512_reduce_add_ps(a),
                _mm512_reduce_add_ps(b),
                _mm512_reduce_add_ps(c),
                _mm512_reduce_add_ps(d),
            ]
        }

        #[inline(always)]
        unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: usize) {
            Avx2::transpose(from, from_stride, to, to_stride);
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub(in crate::backend) mod arm {
    use std::arch::aarch64::{float32x4_t, vaddq_f32, vdupq_n_f32, vfmaq_f32, vmulq_f32, vsubq_f32};

    use super::Simd;

    pub struct Neon;

    impl Simd for Neon {
        intrinsics!(float32x4_t, 4 x 4, vdupq_n_f32, add vaddq_f32, sub vsubq_f32, mul vmulq_f32; |a, b, c| vfmaq_f32(c, a, b));
    }
}
