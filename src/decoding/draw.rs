//! Drawing a token on the host: the temperature and the cutoffs of a [`Sampling`], without sorting a vocabulary.

use std::cmp::Ordering;

use super::Sampling;
use super::logits::{Candidate, Softmax, likelier, likeliest};
use crate::error::Result;

impl Sampling {
    /// The token that `uniform`, a random number in `[0, 1)`, picks from logits that have been adjusted.
    pub(super) fn draw(&self, logits: &[f32], uniform: f64) -> Result<u32> {
        let softmax = Softmax::of(logits, self.temperature)?;
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == softmax.peak).unwrap_or(0) as u32);
        }
        if !self.has_cutoffs(logits.len()) {
            return Ok(draw_among_all(logits, softmax, uniform));
        }
        let mut pool = self.nucleus(logits, softmax)?;
        if self.typical_p < 1.0 {
            pool.keep_typical(self.typical_p);
        }
        if self.epsilon_cutoff > 0.0 {
            pool.keep_at_least(self.epsilon_cutoff);
        }
        if self.eta_cutoff > 0.0 {
            pool.keep_at_least(self.eta_cutoff.min(self.eta_cutoff.sqrt() * libm::exp(-pool.entropy())));
        }
        let drawn = pool.reach(uniform * pool.total(), likelier);
        Ok(pool.candidates[drawn].0)
    }

    /// The tokens that top-k, top-p and min-p leave.
    fn nucleus(&self, logits: &[f32], softmax: Softmax) -> Result<Pool> {
        // The logit that has this weight. A banned token reaches none.
        let logit_of = |weight: f64| {
            ((f64::from(softmax.peak) + self.temperature * libm::log(weight)) as f32).max(f32::MIN)
        };
        let (mut pool, total);
        if self.top_k < logits.len() {
            pool = Pool { candidates: likeliest(logits, self.top_k, f32::MIN)?, softmax };
            total = pool.total();
        } else {
            total = if self.top_p < 1.0 { softmax.total(logits) } else { 0.0 };
            // The tokens below this weight do not make up the share that top-p drops, even all together.
            let negligible = (1.0 - self.top_p) * total / logits.len() as f64;
            let floor = logit_of(negligible.max(self.min_p));
            pool = Pool { candidates: likeliest(logits, usize::MAX, floor)?, softmax };
        }
        if self.top_p < 1.0 {
            let last = pool.reach(self.top_p * total, likelier);
            pool.candidates.truncate(last + 1);
        }
        let floor = logit_of(self.min_p);
        pool.candidates.retain(|&(_, logit)| logit >= floor && softmax.weight(logit) > 0.0);
        Ok(pool)
    }
}

/// In the tokens' own order. It finds the block first, and then the token in it.
fn draw_among_all(logits: &[f32], softmax: Softmax, uniform: f64) -> u32 {
    const BLOCK: usize = 256;
    let totals: Vec<f64> = logits.chunks(BLOCK).map(|block| softmax.total(block)).collect();
    let (block, left) = find(totals.iter().copied(), uniform * totals.iter().sum::<f64>());
    let weights = logits[block * BLOCK..].iter().take(BLOCK).map(|&logit| softmax.weight(logit).into());
    (block * BLOCK + find(weights, left).0) as u32
}

/// The first weight with which the sum exceeds `mass`, and the part of `mass` that falls on it. If rounding leaves the sum
/// short, it is the last one above 0.
fn find(weights: impl Iterator<Item = f64>, mut mass: f64) -> (usize, f64) {
    let mut found = (0, mass);
    for (at, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        found = (at, mass);
        if mass < weight {
            break;
        }
        mass -= weight;
    }
    found
}

/// The tokens that can still be drawn. There is at least one.
struct Pool {
    candidates: Vec<Candidate>,
    softmax: Softmax,
}

impl Pool {
    fn weight(&self, &(_, logit): &Candidate) -> f64 {
        self.softmax.weight(logit).into()
    }

    fn total_of(&self, candidates: &[Candidate]) -> f64 {
        candidates.iter().map(|candidate| self.weight(candidate)).sum()
    }

    fn total(&self) -> f64 {
        self.total_of(&self.candidates)
    }

    /// The place in `order` at which the sum of the weights reaches `mass`, or else the last. That candidate is then in its
    /// place, behind those that come before it. Halving finds it in linear time.
    fn reach(&mut self, mut mass: f64, order: impl Fn(&Candidate, &Candidate) -> Ordering) -> usize {
        let (mut start, mut end) = (0, self.candidates.len());
        while end - start > 1 {
            let middle = start.midpoint(end);
            self.candidates[start..end].select_nth_unstable_by(middle - start, &order);
            let first_half = self.total_of(&self.candidates[start..middle]);
            if first_half >= mass {
                end = middle;
            } else {
                mass -= first_half;
                start = middle;
            }
        }
        start
    }

    /// The logit that a draw has on average.
    fn mean_logit(&self) -> f64 {
        let weighted =
            self.candidates.iter().map(|candidate| self.weight(candidate) * f64::from(candidate.1));
        weighted.sum::<f64>() / self.total()
    }

    fn entropy(&self) -> f64 {
        libm::log(self.total()) - self.softmax.log_weight(self.mean_logit())
    }

    /// Keeps the tokens whose surprise is nearest to the entropy, until their probabilities reach `share`. That distance is in
    /// proportion to a logit's from the mean one.
    fn keep_typical(&mut self, share: f64) {
        let mean = self.mean_logit();
        let distance = |&(_, logit): &Candidate| (f64::from(logit) - mean).abs();
        let last = self.reach(share * self.total(), |a, b| distance(a).total_cmp(&distance(b)));
        let furthest = distance(&self.candidates[last]);
        self.candidates.retain(|candidate| distance(candidate) <= furthest);
    }

    /// Keeps the tokens that have this probability, or else the likeliest.
    fn keep_at_least(&mut self, probability: f64) {
        let heaviest = self.candidates.iter().map(|candidate| self.weight(candidate)).fold(0.0, f64::max);
        let (least, softmax) = (heaviest.min(probability * self.total()), self.softmax);
        self.candidates.retain(|&(_, logit)| f64::from(softmax.weight(logit)) >= least);
    }
}
