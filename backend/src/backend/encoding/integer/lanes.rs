//! The integer instructions that products of quantized weights are written in, for each instruction set.

#![allow(unsafe_op_in_unsafe_fn, reason = "every method has the one requirement that `Lanes` states")]

use crate::backend::cpu::simd::{Arrays, Simd};

pub(in crate::backend::encoding) type Floats<L> = <<L as Lanes>::Simd as Simd>::Vector;

/// Vectors of 32-bit words, with a lane for each column of a product. Every method requires a CPU with the
/// instructions, and pointers to the bytes that it reads.
pub(in crate::backend::encoding) trait Lanes {
    type Simd: Simd<Real = f32>;
    type Words: Copy;
    /// The vectors of columns that a tile has registers for.
    const PANELS: usize;
    /// Whether `add_products` takes the weights' bytes as signed.
    const SIGNED: bool = false;
    /// Whether `add_products` needs its limit on neighbours.
    const SATURATES: bool = false;

    /// Runs `work` compiled for these instructions.
    unsafe fn enable(work: impl FnOnce());
    /// The four words at `start + lane * stride + offset`, each in that lane of its own vector.
    unsafe fn transposed(start: *const u8, stride: usize, offset: usize) -> [Self::Words; 4];
    unsafe fn splat(word: i32) -> Self::Words;
    unsafe fn add(a: Self::Words, b: Self::Words) -> Self::Words;
    unsafe fn and(a: Self::Words, b: Self::Words) -> Self::Words;
    unsafe fn xor(a: Self::Words, b: Self::Words) -> Self::Words;
    unsafe fn shift_left(a: Self::Words, bits: u32) -> Self::Words;
    /// It copies the sign.
    unsafe fn shift_right(a: Self::Words, bits: u32) -> Self::Words;
    /// The low 32 bits of each product.
    unsafe fn multiply(a: Self::Words, b: Self::Words) -> Self::Words;
    /// The entry of `table` that each byte chooses. All must be below 16.
    unsafe fn look_up(table: [u8; 16], choices: Self::Words) -> Self::Words;
    unsafe fn to_floats(a: Self::Words) -> Floats<Self>;
    /// Of the f16 in the low half of each word.
    unsafe fn widen_f16(a: Self::Words) -> Floats<Self>;
    /// Adds to each lane the products of its four bytes of `weights` with the four signed ones of `inputs`. No two
    /// neighbours among those may add up to more than 128. If `IS_SMALL`, all of a sum's products must fit an i16.
    unsafe fn add_products<const IS_SMALL: bool>(
        sums: Self::Words,
        weights: Self::Words,
        inputs: Self::Words,
    ) -> Self::Words;

    /// Adds to each lane the products of its two i16 of `a` with those of `b`.
    #[inline(always)]
    unsafe fn add_pairs(sums: Self::Words, a: Self::Words, b: Self::Words) -> Self::Words {
        let low = Self::multiply(
            Self::shift_right(Self::shift_left(a, 16), 16),
            Self::shift_right(Self::shift_left(b, 16), 16),
        );
        Self::add(sums, Self::add(low, Self::multiply(Self::shift_right(a, 16), Self::shift_right(b, 16))))
    }

    /// What `add_products` starts from, for sums that are to include `offset`.
    #[inline(always)]
    unsafe fn begin<const IS_SMALL: bool>(offset: Self::Words) -> Self::Words {
        offset
    }

    /// The sums as i32.
    #[inline(always)]
    unsafe fn end<const IS_SMALL: bool>(sums: Self::Words, _offset: Self::Words) -> Self::Words {
        sums
    }

    /// The same bits.
    #[inline(always)]
    unsafe fn as_floats(a: Self::Words) -> Floats<Self> {
        std::mem::transmute_copy(&a)
    }

    /// The same bits.
    #[inline(always)]
    unsafe fn as_words(a: Floats<Self>) -> Self::Words {
        std::mem::transmute_copy(&a)
    }

    /// The bits of `mask`, after a move by `bits` to the left, or to the right if that is negative.
    #[inline(always)]
    unsafe fn field(a: Self::Words, bits: i32, mask: i32) -> Self::Words {
        let moved = if bits < 0 {
            Self::shift_right(a, bits.unsigned_abs())
        } else {
            Self::shift_left(a, bits as u32)
        };
        Self::and(moved, Self::splat(mask))
    }
}

pub struct Portable;

impl Lanes for Portable {
    type Simd = Arrays<f32, 4, false>;
    type Words = [i32; 4];
    const PANELS: usize = 1;

    unsafe fn enable(work: impl FnOnce()) {
        work();
    }

    unsafe fn transposed(start: *const u8, stride: usize, offset: usize) -> [[i32; 4]; 4] {
        let word =
            |at: usize, lane: usize| i32::from_le_bytes(*start.add(lane * stride + offset + 4 * at).cast());
        std::array::from_fn(|at| std::array::from_fn(|lane| word(at, lane)))
    }

    unsafe fn splat(word: i32) -> [i32; 4] {
        [word; 4]
    }

    unsafe fn add(a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        std::array::from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    unsafe fn and(a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        std::array::from_fn(|lane| a[lane] & b[lane])
    }

    unsafe fn xor(a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        std::array::from_fn(|lane| a[lane] ^ b[lane])
    }

    unsafe fn shift_left(a: [i32; 4], bits: u32) -> [i32; 4] {
        a.map(|word| word << bits)
    }

    unsafe fn shift_right(a: [i32; 4], bits: u32) -> [i32; 4] {
        a.map(|word| word >> bits)
    }

    unsafe fn multiply(a: [i32; 4], b: [i32; 4]) -> [i32; 4] {
        std::array::from_fn(|lane| a[lane].wrapping_mul(b[lane]))
    }

    unsafe fn look_up(table: [u8; 16], choices: [i32; 4]) -> [i32; 4] {
        choices.map(|word| i32::from_le_bytes(word.to_le_bytes().map(|choice| table[usize::from(choice)])))
    }

    unsafe fn to_floats(a: [i32; 4]) -> [f32; 4] {
        a.map(|word| word as f32)
    }

    unsafe fn widen_f16(a: [i32; 4]) -> [f32; 4] {
        a.map(|word| half::f16::from_bits(word as u16).to_f32())
    }

    unsafe fn add_products<const IS_SMALL: bool>(
        sums: [i32; 4],
        weights: [i32; 4],
        inputs: [i32; 4],
    ) -> [i32; 4] {
        std::array::from_fn(|lane| {
            let pairs = weights[lane].to_le_bytes().into_iter().zip(inputs[lane].to_le_bytes());
            pairs.fold(sums[lane], |sum, (weight, input)| sum + i32::from(weight) * i32::from(input as i8))
        })
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::Lanes;
    use crate::backend::cpu::isa::{with_avx2, with_avx512};
    use crate::backend::cpu::simd::x86 as simd;

    /// The same address. Seeing through it, the compiler would keep a pointer for each lane, most of them in memory.
    #[inline(always)]
    #[allow(clippy::pointers_in_nomem_asm_block, reason = "it is not followed")]
    unsafe fn opaque(mut address: *const u8) -> *const u8 {
        std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags));
        address
    }

    /// What both widths write alike. Without VNNI, products go through sums of pairs in 16 bits.
    macro_rules! shared {
        ($words:ty, $floats:ty: $splat:ident $and:ident $xor:ident $left:ident $right:ident $convert:ident
         $multiply:ident $repeat:ident $shuffle:ident
         $low_32:ident $high_32:ident $low_64:ident $high_64:ident
         $dot:ident $pairs:ident $widen:ident $add_16:ident $add_32:ident) => {
            type Words = $words;
            const SATURATES: bool = !VNNI;

            #[inline(always)]
            unsafe fn transposed(start: *const u8, stride: usize, offset: usize) -> [$words; 4] {
                let a = Self::quarters(opaque(start).add(offset), 4 * stride);
                let b = Self::quarters(opaque(opaque(start).add(stride)).add(offset), 4 * stride);
                let c = Self::quarters(opaque(opaque(start).add(2 * stride)).add(offset), 4 * stride);
                let d = Self::quarters(opaque(opaque(start).add(3 * stride)).add(offset), 4 * stride);
                let (ab, cd) = ($low_32(a, b), $low_32(c, d));
                let (later_ab, later_cd) = ($high_32(a, b), $high_32(c, d));
                [$low_64(ab, cd), $high_64(ab, cd), $low_64(later_ab, later_cd), $high_64(later_ab, later_cd)]
            }

            #[inline(always)]
            unsafe fn splat(word: i32) -> $words {
                $splat(word)
            }

            #[inline(always)]
            unsafe fn add(a: $words, b: $words) -> $words {
                $add_32(a, b)
            }

            #[inline(always)]
            unsafe fn add_pairs(sums: $words, a: $words, b: $words) -> $words {
                $add_32(sums, $widen(a, b))
            }

            #[inline(always)]
            unsafe fn and(a: $words, b: $words) -> $words {
                $and(a, b)
            }

            #[inline(always)]
            unsafe fn xor(a: $words, b: $words) -> $words {
                $xor(a, b)
            }

            #[inline(always)]
            unsafe fn shift_left(a: $words, bits: u32) -> $words {
                $left(a, $splat(bits as i32))
            }

            #[inline(always)]
            unsafe fn shift_right(a: $words, bits: u32) -> $words {
                $right(a, $splat(bits as i32))
            }

            #[inline(always)]
            unsafe fn multiply(a: $words, b: $words) -> $words {
                $multiply(a, b)
            }

            #[inline(always)]
            unsafe fn look_up(table: [u8; 16], choices: $words) -> $words {
                $shuffle($repeat(std::mem::transmute::<[u8; 16], __m128i>(table)), choices)
            }

            #[inline(always)]
            unsafe fn to_floats(a: $words) -> $floats {
                $convert(a)
            }

            #[inline(always)]
            unsafe fn add_products<const IS_SMALL: bool>(
                sums: $words,
                weights: $words,
                inputs: $words,
            ) -> $words {
                match (VNNI, IS_SMALL) {
                    (true, _) => $dot(sums, weights, inputs),
                    (false, true) => $add_16(sums, $pairs(weights, inputs)),
                    (false, false) => $add_32(sums, $widen($pairs(weights, inputs), $splat(0x0001_0001))),
                }
            }

            #[inline(always)]
            unsafe fn begin<const IS_SMALL: bool>(offset: $words) -> $words {
                if IS_SMALL && !VNNI { $splat(0) } else { offset }
            }

            #[inline(always)]
            unsafe fn end<const IS_SMALL: bool>(sums: $words, offset: $words) -> $words {
                if IS_SMALL && !VNNI { $add_32($widen(sums, $splat(0x0001_0001)), offset) } else { sums }
            }
        };
    }

    pub struct Avx2<const VNNI: bool>;

    impl<const VNNI: bool> Avx2<VNNI> {
        /// 16 bytes for each half.
        #[inline(always)]
        unsafe fn quarters(start: *const u8, stride: usize) -> __m256i {
            _mm256_loadu2_m128i(start.add(stride).cast(), start.cast())
        }
    }

    impl<const VNNI: bool> Lanes for Avx2<VNNI> {
        type Simd = simd::Avx2;
        const PANELS: usize = 1;

        shared!(__m256i, __m256: _mm256_set1_epi32 _mm256_and_si256 _mm256_xor_si256 _mm256_sllv_epi32
            _mm256_srav_epi32 _mm256_cvtepi32_ps
            _mm256_mullo_epi32 _mm256_broadcastsi128_si256 _mm256_shuffle_epi8
            _mm256_unpacklo_epi32 _mm256_unpackhi_epi32 _mm256_unpacklo_epi64 _mm256_unpackhi_epi64
            _mm256_dpbusd_avx_epi32 _mm256_maddubs_epi16 _mm256_madd_epi16 _mm256_add_epi16 _mm256_add_epi32);

        #[inline(always)]
        unsafe fn enable(work: impl FnOnce()) {
            #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
            fn with_vnni(work: impl FnOnce()) {
                work();
            }
            if VNNI { with_vnni(work) } else { with_avx2(work) }
        }

        #[inline(always)]
        unsafe fn widen_f16(a: __m256i) -> __m256 {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }
    }

    pub struct Avx512<const VNNI: bool>;

    impl<const VNNI: bool> Avx512<VNNI> {
        /// 16 bytes for each quarter.
        #[inline(always)]
        unsafe fn quarters(start: *const u8, stride: usize) -> __m512i {
            let first = _mm512_castsi128_si512(_mm_loadu_si128(start.cast()));
            let two = _mm512_inserti32x4::<1>(first, _mm_loadu_si128(start.add(stride).cast()));
            let three = _mm512_inserti32x4::<2>(two, _mm_loadu_si128(start.add(2 * stride).cast()));
            _mm512_inserti32x4::<3>(three, _mm_loadu_si128(start.add(3 * stride).cast()))
        }
    }

    impl<const VNNI: bool> Lanes for Avx512<VNNI> {
        type Simd = simd::Avx512;
        const PANELS: usize = 2;

        shared!(__m512i, __m512: _mm512_set1_epi32 _mm512_and_si512 _mm512_xor_si512 _mm512_sllv_epi32
            _mm512_srav_epi32 _mm512_cvtepi32_ps
            _mm512_mullo_epi32 _mm512_broadcast_i32x4 _mm512_shuffle_epi8
            _mm512_unpacklo_epi32 _mm512_unpackhi_epi32 _mm512_unpacklo_epi64 _mm512_unpackhi_epi64
            _mm512_dpbusd_epi32 _mm512_maddubs_epi16 _mm512_madd_epi16 _mm512_add_epi16 _mm512_add_epi32);

        #[inline(always)]
        unsafe fn enable(work: impl FnOnce()) {
            #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")]
            fn with_vnni(work: impl FnOnce()) {
                work();
            }
            if VNNI { with_vnni(work) } else { with_avx512(work) }
        }

        #[inline(always)]
        unsafe fn widen_f16(a: __m512i) -> __m512 {
            _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a))
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub mod arm {
    use std::arch::aarch64::*;
    use std::arch::asm;

    use super::Lanes;
    use crate::backend::cpu::simd::arm::Neon;

    /// NEON with the dot product extension.
    pub struct Dot;

    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
        sums
    }

    impl Lanes for Dot {
        type Simd = Neon;
        type Words = int32x4_t;
        const PANELS: usize = 2;
        const SIGNED: bool = true;

        #[inline(always)]
        unsafe fn enable(work: impl FnOnce()) {
            #[target_feature(enable = "dotprod")]
            fn with_dot(work: impl FnOnce()) {
                work();
            }
            with_dot(work);
        }

        #[inline(always)]
        unsafe fn transposed(start: *const u8, stride: usize, offset: usize) -> [int32x4_t; 4] {
            let [a, b, c, d] =
                [0, 1, 2, 3].map(|lane| vreinterpretq_s32_u8(vld1q_u8(start.add(lane * stride + offset))));
            let (ac, bd) = (vzipq_s32(a, c), vzipq_s32(b, d));
            let (first, later) = (vzipq_s32(ac.0, bd.0), vzipq_s32(ac.1, bd.1));
            [first.0, first.1, later.0, later.1]
        }

        #[inline(always)]
        unsafe fn splat(word: i32) -> int32x4_t {
            vdupq_n_s32(word)
        }

        #[inline(always)]
        unsafe fn add(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vaddq_s32(a, b)
        }

        #[inline(always)]
        unsafe fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vandq_s32(a, b)
        }

        #[inline(always)]
        unsafe fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            veorq_s32(a, b)
        }

        #[inline(always)]
        unsafe fn shift_left(a: int32x4_t, bits: u32) -> int32x4_t {
            vshlq_s32(a, vdupq_n_s32(bits as i32))
        }

        #[inline(always)]
        unsafe fn shift_right(a: int32x4_t, bits: u32) -> int32x4_t {
            vshlq_s32(a, vdupq_n_s32(-(bits as i32)))
        }

        #[inline(always)]
        unsafe fn multiply(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vmulq_s32(a, b)
        }

        #[inline(always)]
        unsafe fn look_up(table: [u8; 16], choices: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(choices)))
        }

        #[inline(always)]
        unsafe fn to_floats(a: int32x4_t) -> float32x4_t {
            vcvtq_f32_s32(a)
        }

        #[inline(always)]
        unsafe fn widen_f16(a: int32x4_t) -> float32x4_t {
            let wide;
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) wide,
                in(vreg) vmovn_s32(a),
                options(pure, nomem, nostack, preserves_flags),
            );
            wide
        }

        #[inline(always)]
        unsafe fn add_products<const IS_SMALL: bool>(
            sums: int32x4_t,
            weights: int32x4_t,
            inputs: int32x4_t,
        ) -> int32x4_t {
            sdot(sums, weights, inputs)
        }
    }
}
