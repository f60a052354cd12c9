//! Passes over a row of logits on the host. A step makes them for every request, so they are written for the compiler to vectorize.

use std::cmp::Ordering;

use crate::error::{Error, Result};
use crate::memory::try_with_capacity;

const LANES: usize = 16;

/// The probabilities of a row's tokens at a temperature, up to a common factor. The likeliest has a weight of 1.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    pub peak: f32,
    scale: f32,
}

impl Softmax {
    /// Fails if the logits have a NaN or no finite maximum.
    pub fn of(logits: &[f32], temperature: f64) -> Result<Self> {
        let peak = highest(logits);
        if !peak.is_finite() {
            return Err(Error::non_finite_logits(peak));
        }
        // An infinite scale would make a NaN of the peak.
        Ok(Self { peak, scale: (temperature.recip() as f32).min(f32::MAX) })
    }

    #[inline(always)]
    pub fn weight(self, logit: f32) -> f32 {
        exp((logit - self.peak) * self.scale)
    }

    pub fn log_weight(self, logit: f64) -> f64 {
        (logit - f64::from(self.peak)) * f64::from(self.scale)
    }

    /// The sum of the weights.
    pub fn total(self, logits: &[f32]) -> f64 {
        let mut total = 0.0;
        // Sums in f32 are kept short, so that a small weight is not lost beside the peak's.
        for block in logits.chunks(LANES * LANES) {
            let mut weights = [0.0; LANES * LANES];
            for (weight, &logit) in weights.iter_mut().zip(block) {
                *weight = self.weight(logit);
            }
            let mut sums = [0.0; LANES];
            for vector in weights.as_chunks::<LANES>().0 {
                sums = std::array::from_fn(|lane| sums[lane] + vector[lane]);
            }
            total += sums.into_iter().map(f64::from).sum::<f64>();
        }
        total
    }
}

/// For `x <= 0`, within 3e-7 of its value, and 0 below e^-87. Unlike libm's, it has no branch.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this rounds a number to a whole one, which the sum's lowest bits then hold.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const LEAST: f32 = -87.0;

    // e^x = 2^n * e^r, with r so small that Taylor's series serves.
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2[0] - n * LN_2[1];
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * tail));
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x >= LEAST { series * power } else { 0.0 }
}

/// NaN if any is.
fn highest(logits: &[f32]) -> f32 {
    let higher = |best: f32, next: f32| if next > best || next.is_nan() { next } else { best };
    let (vectors, rest) = logits.as_chunks::<LANES>();
    let peaks = vectors.iter().fold([f32::NEG_INFINITY; LANES], |peaks, vector| {
        std::array::from_fn(|lane| higher(peaks[lane], vector[lane]))
    });
    peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, higher)
}

/// A token and its logit.
pub(super) type Candidate = (u32, f32);

pub(super) fn likelier(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` likeliest of the tokens whose logits reach `floor`, in no order.
pub(super) fn likeliest(logits: &[f32], count: usize, mut floor: f32) -> Result<Vec<Candidate>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let room = count.saturating_mul(4).max(256).min(logits.len());
    let mut kept = try_with_capacity(room)?;
    for (token, &logit) in (0..).zip(logits) {
        if logit >= floor {
            kept.push((token, logit));
            // Once a few are known, nearly all others fall below the least of them.
            if kept.len() == room && count < room {
                floor = kept.select_nth_unstable_by(count - 1, likelier).1.1;
                kept.truncate(count);
            }
        }
    }
    if count < kept.len() {
        kept.select_nth_unstable_by(count, likelier);
        kept.truncate(count);
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_near_libms() {
        for x in (0..87_000).map(|step| step as f32 * -1e-3) {
            let error = f64::from(exp(x)) / libm::exp(x.into()) - 1.0;
            assert!(error.abs() < 3e-7, "{error} at {x}");
        }
        assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
    }
}
