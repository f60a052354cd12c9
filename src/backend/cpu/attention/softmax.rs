//! The online softmax of one query, whose scores come a span at a time.

use crate::backend::cpu::math::{self, Scalars};

/// Rows of scores are worked on in whole groups of this many.
pub(super) const GROUP: usize = 16;

/// Over the scores so far. All slices that it is given are whole groups.
#[derive(Clone, Copy)]
pub(super) struct Running {
    max: f32,
    /// Of `exp((score - max) * scale)`.
    sum: f32,
    /// The weight that the spans before the last one have together.
    pub earlier_share: f32,
    /// The weighted mean of the weights' gradients.
    pub mean_gradient: f32,
}

impl Running {
    pub const START: Self = Self { max: f32::MIN, sum: 0.0, earlier_share: 0.0, mean_gradient: 0.0 };

    /// Takes in `scores`, and turns them into their weights among all so far: zeros, if all are minus infinity.
    #[inline(always)]
    pub fn extend(&mut self, scores: &mut [f32], scale: f32, mut machine: Scalars) {
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let mut maxima = [self.max; GROUP];
        for group in scores.as_chunks::<GROUP>().0 {
            for i in 0..GROUP {
                maxima[i] = larger(maxima[i], group[i]);
            }
        }
        let max = fold(maxima, larger);
        let earlier =
            if self.sum == 0.0 { 0.0 } else { self.sum * math::exp(&mut machine, (self.max - max) * scale) };
        self.max = max;
        self.sum = earlier + self.exponentiate(scores, scale, machine);
        self.earlier_share = earlier * self.normalize(scores);
    }

    /// Turns `scores`, which it has taken in before, into their weights.
    #[inline(always)]
    pub fn apply(&self, scores: &mut [f32], scale: f32, machine: Scalars) {
        self.exponentiate(scores, scale, machine);
        self.normalize(scores);
    }

    /// Takes in the gradients of the `weights` that `extend` has just made.
    #[inline(always)]
    pub fn extend_mean(&mut self, weights: &[f32], gradients: &[f32]) {
        let mut sums = [0.0; GROUP];
        for (weights, gradients) in
            weights.as_chunks::<GROUP>().0.iter().zip(gradients.as_chunks::<GROUP>().0)
        {
            for i in 0..GROUP {
                sums[i] += weights[i] * gradients[i];
            }
        }
        self.mean_gradient = self.mean_gradient * self.earlier_share + fold(sums, |a, b| a + b);
    }

    /// Returns the sum of the powers.
    #[inline(always)]
    fn exponentiate(&self, scores: &mut [f32], scale: f32, mut machine: Scalars) -> f32 {
        let max = self.max;
        let mut sums = [0.0; GROUP];
        for group in scores.as_chunks_mut::<GROUP>().0 {
            for i in 0..GROUP {
                group[i] = math::exp(&mut machine, (group[i] - max) * scale);
                sums[i] += group[i];
            }
        }
        fold(sums, |a, b| a + b)
    }

    /// Returns the factor.
    #[inline(always)]
    fn normalize(&self, powers: &mut [f32]) -> f32 {
        let factor = if self.sum == 0.0 { 0.0 } else { self.sum.recip() };
        powers.iter_mut().for_each(|power| *power *= factor);
        factor
    }
}

#[inline(always)]
fn fold(mut lanes: [f32; GROUP], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}
