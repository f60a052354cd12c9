//! The online softmax of one query, whose scores come a span at a time.

use crate::backend::cpu::math::{self, Scalars};

/// Rows of scores are worked on in whole groups of this many.
pub(super) const GROUP: usize = 16;

/// Over the scores so far. All slices that it is given are whole groups, and its `scale` is positive.
#[derive(Clone, Copy)]
pub(super) struct Running {
    /// The largest scaled score.
    pub shift: f32,
    /// Of `exp(score * scale - shift)`.
    pub sum: f32,
    /// The weight that the spans before the last one have together.
    pub earlier_share: f32,
}

impl Running {
    pub const START: Self = Self { shift: f32::MIN, sum: 0.0, earlier_share: 0.0 };

    /// Takes in `scores`, and turns them into their weights among all so far: zeros, if all are minus infinity.
    #[inline(always)]
    pub fn extend(&mut self, scores: &mut [f32], scale: f32, mut machine: Scalars) {
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let mut maxima = [f32::NEG_INFINITY; GROUP];
        for group in scores.as_chunks::<GROUP>().0 {
            for i in 0..GROUP {
                maxima[i] = larger(maxima[i], group[i]);
            }
        }
        let shift = larger(self.shift, fold(maxima, larger) * scale);
        let earlier =
            if self.sum == 0.0 { 0.0 } else { self.sum * math::exp(&mut machine, self.shift - shift) };
        let mut sums = [0.0; GROUP];
        for group in scores.as_chunks_mut::<GROUP>().0 {
            for i in 0..GROUP {
                group[i] = math::exp(&mut machine, group[i] * scale - shift);
                sums[i] += group[i];
            }
        }
        self.shift = shift;
        self.sum = earlier + fold(sums, |a, b| a + b);
        let factor = self.factor();
        scores.iter_mut().for_each(|power| *power *= factor);
        self.earlier_share = earlier * factor;
    }

    /// Turns `scores`, which it has taken in, into their weights, and the weights' `gradients` into `chain` times those
    /// of the scaled scores. `mean` is the gradients' weighted mean.
    #[inline(always)]
    pub fn differentiate(
        &self,
        [scores, gradients]: [&mut [f32]; 2],
        [scale, mean, chain]: [f32; 3],
        mut machine: Scalars,
    ) {
        let shift = self.shift;
        let factor = self.factor();
        for (scores, gradients) in
            scores.as_chunks_mut::<GROUP>().0.iter_mut().zip(gradients.as_chunks_mut::<GROUP>().0)
        {
            for i in 0..GROUP {
                scores[i] = math::exp(&mut machine, scores[i] * scale - shift) * factor;
                gradients[i] = (gradients[i] - mean) * scores[i] * chain;
            }
        }
    }

    #[inline(always)]
    fn factor(&self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { self.sum.recip() }
    }
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_groups, a_rest) = a.as_chunks::<GROUP>();
    let (b_groups, b_rest) = b.as_chunks::<GROUP>();
    let mut sums = [0.0; GROUP];
    for (a, b) in a_groups.iter().zip(b_groups) {
        for i in 0..GROUP {
            sums[i] += a[i] * b[i];
        }
    }
    a_rest.iter().zip(b_rest).fold(fold(sums, |a, b| a + b), |sum, (a, b)| sum + a * b)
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
