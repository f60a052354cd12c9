//! The transforms of Winograd's F(4, 3), which gives 4 results of a kernel of 3 from 6 products.
//!
//! It evaluates polynomials at 0, `A`, `-A`, `B`, `-B` and infinity, in that order. These points are exact in binary, and
//! round several times less than the usual 1 and 2.

#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use crate::backend::cpu::simd::Simd;

const A: f32 = 0.625;
const B: f32 = 1.5;
/// One over the product of each point's distances to the other finite ones.
const AT_ZERO: f32 = 1.0 / (A * A * B * B);
const AT_A: f32 = 1.0 / (2.0 * A * A * (A * A - B * B));
const AT_B: f32 = 1.0 / (2.0 * B * B * (B * B - A * A));

/// A linear map from `FROM` vectors to `TO`. It requires what `Simd` does.
pub(super) trait Transform<const FROM: usize, const TO: usize> {
    unsafe fn apply<S: Simd<Real = f32>>(x: [S::Vector; FROM]) -> [S::Vector; TO];
}

/// `T` along both axes of a square. `load` and `store` take a row and a column.
#[inline(always)]
pub(super) unsafe fn transform_2d<
    S: Simd<Real = f32>,
    T: Transform<FROM, TO>,
    const FROM: usize,
    const TO: usize,
>(
    load: impl Fn(usize, usize) -> S::Vector,
    store: impl Fn(usize, usize, S::Vector),
) {
    let mut half = [[S::zero(); FROM]; TO];
    for col in 0..FROM {
        let mut line = [S::zero(); FROM];
        for row in 0..FROM {
            line[row] = load(row, col);
        }
        let line = T::apply::<S>(line);
        for row in 0..TO {
            half[row][col] = line[row];
        }
    }
    for row in 0..TO {
        let line = T::apply::<S>(half[row]);
        for col in 0..TO {
            store(row, col, line[col]);
        }
    }
}

/// `factor * x + term`
#[inline(always)]
unsafe fn axpy<S: Simd<Real = f32>>(factor: f32, x: S::Vector, term: S::Vector) -> S::Vector {
    S::mul_add(S::splat(factor), x, term)
}

#[inline(always)]
unsafe fn times<S: Simd<Real = f32>>(factor: f32, x: S::Vector) -> S::Vector {
    S::mul(S::splat(factor), x)
}

/// A polynomial at `point` and at `-point`, from its even part and its odd part over `point`.
#[inline(always)]
unsafe fn at_both<S: Simd<Real = f32>>(point: f32, even: S::Vector, odd: S::Vector) -> [S::Vector; 2] {
    [axpy::<S>(point, odd, even), axpy::<S>(-point, odd, even)]
}

/// From 6 pixels to the points.
pub(super) struct Input;

impl Transform<6, 6> for Input {
    #[inline(always)]
    unsafe fn apply<S: Simd<Real = f32>>([d0, d1, d2, d3, d4, d5]: [S::Vector; 6]) -> [S::Vector; 6] {
        let [product, sum] = [A * A * B * B, A * A + B * B];
        let [a, minus_a] = at_both::<S>(A, axpy::<S>(-B * B, d2, d4), axpy::<S>(-B * B, d1, d3));
        let [b, minus_b] = at_both::<S>(B, axpy::<S>(-A * A, d2, d4), axpy::<S>(-A * A, d1, d3));
        let zero = axpy::<S>(product, d0, axpy::<S>(-sum, d2, d4));
        let infinity = axpy::<S>(product, d1, axpy::<S>(-sum, d3, d5));
        [zero, a, minus_a, b, minus_b, infinity]
    }
}

/// From 3 weights to the points.
pub(super) struct Weight;

impl Transform<3, 6> for Weight {
    #[inline(always)]
    unsafe fn apply<S: Simd<Real = f32>>([g0, g1, g2]: [S::Vector; 3]) -> [S::Vector; 6] {
        let [a, minus_a] = at_both::<S>(A * AT_A, times::<S>(AT_A, axpy::<S>(A * A, g2, g0)), g1);
        let [b, minus_b] = at_both::<S>(B * AT_B, times::<S>(AT_B, axpy::<S>(B * B, g2, g0)), g1);
        [times::<S>(AT_ZERO, g0), a, minus_a, b, minus_b, g2]
    }
}

/// From the products at the points to 4 results.
pub(super) struct Output;

impl Transform<6, 4> for Output {
    #[inline(always)]
    unsafe fn apply<S: Simd<Real = f32>>(
        [zero, a, minus_a, b, minus_b, infinity]: [S::Vector; 6],
    ) -> [S::Vector; 4] {
        let [even_a, odd_a] = [S::add(a, minus_a), S::sub(a, minus_a)];
        let [even_b, odd_b] = [S::add(b, minus_b), S::sub(b, minus_b)];
        [
            S::add(zero, S::add(even_a, even_b)),
            axpy::<S>(A, odd_a, times::<S>(B, odd_b)),
            axpy::<S>(A * A, even_a, times::<S>(B * B, even_b)),
            axpy::<S>(A * A * A, odd_a, axpy::<S>(B * B * B, odd_b, infinity)),
        ]
    }
}

/// The transpose of `Output`, for the results' gradients.
pub(super) struct OutputAdjoint;

impl Transform<4, 6> for OutputAdjoint {
    #[inline(always)]
    unsafe fn apply<S: Simd<Real = f32>>([y0, y1, y2, y3]: [S::Vector; 4]) -> [S::Vector; 6] {
        let [a, minus_a] = at_both::<S>(A, axpy::<S>(A * A, y2, y0), axpy::<S>(A * A, y3, y1));
        let [b, minus_b] = at_both::<S>(B, axpy::<S>(B * B, y2, y0), axpy::<S>(B * B, y3, y1));
        [y0, a, minus_a, b, minus_b, y3]
    }
}

/// The transpose of `Weight`, which gives the weights' gradients.
pub(super) struct WeightAdjoint;

impl Transform<6, 3> for WeightAdjoint {
    #[inline(always)]
    unsafe fn apply<S: Simd<Real = f32>>(
        [zero, a, minus_a, b, minus_b, infinity]: [S::Vector; 6],
    ) -> [S::Vector; 3] {
        let [even_a, odd_a] = [S::add(a, minus_a), S::sub(a, minus_a)];
        let [even_b, odd_b] = [S::add(b, minus_b), S::sub(b, minus_b)];
        [
            axpy::<S>(AT_A, even_a, axpy::<S>(AT_B, even_b, times::<S>(AT_ZERO, zero))),
            axpy::<S>(A * AT_A, odd_a, times::<S>(B * AT_B, odd_b)),
            axpy::<S>(A * A * AT_A, even_a, axpy::<S>(B * B * AT_B, even_b, infinity)),
        ]
    }
}
