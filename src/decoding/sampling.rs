//! Choosing a token from a model's logits.

use std::cmp::Ordering;

use crate::error::{Error, Result};
use crate::memory::{try_collect, try_with_capacity};
use crate::tensor::Rng;

/// How the next token is chosen. As in transformers, the order is the penalty, the bans, the temperature, top-k, top-p
/// and min-p.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    pub(super) repetition_penalty: f64,
    penalty_last_n: usize,
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) min_p: f64,
    no_repeat_ngram_size: usize,
    pub(super) suppressed: Vec<u32>,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// Whether it has a penalty or a ban.
    pub(super) fn changes_logits(&self) -> bool {
        self.repetition_penalty != 1.0 || self.no_repeat_ngram_size > 0 || !self.suppressed.is_empty()
    }

    /// Among all tokens, by their logits divided by `temperature`. Higher is bolder, and 0 is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self {
            repetition_penalty: 1.0,
            penalty_last_n: usize::MAX,
            temperature,
            top_k: usize::MAX,
            top_p: 1.0,
            min_p: 0.0,
            no_repeat_ngram_size: 0,
            suppressed: Vec::new(),
        }
    }

    /// Only among this many of the likeliest.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Of those, only among the fewest whose probabilities reach this sum.
    #[must_use]
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    /// Of those, only among the ones with at least this share of the likeliest one's probability.
    #[must_use]
    pub fn min_p(self, min_p: f64) -> Self {
        Self { min_p, ..self }
    }

    /// Never a token that would repeat a run of this many. With 0, any may come.
    #[must_use]
    pub fn no_repeat_ngram_size(self, no_repeat_ngram_size: usize) -> Self {
        Self { no_repeat_ngram_size, ..self }
    }

    /// Never one of these tokens.
    #[must_use]
    pub fn suppress_tokens(self, suppressed: Vec<u32>) -> Self {
        Self { suppressed, ..self }
    }

    /// Before all else, divides the logit of each token that has come up by this, or multiplies a negative one.
    #[must_use]
    pub fn repetition_penalty(self, repetition_penalty: f64) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Lets the repetition penalty count only the last so many tokens, as llama.cpp's does.
    #[must_use]
    pub fn penalty_last_n(self, penalty_last_n: usize) -> Self {
        Self { penalty_last_n, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { repetition_penalty: penalty, temperature, top_k, top_p, min_p, .. } = *self;
        Error::check_not_negative("the temperature", temperature)?;
        Error::check_setting("top-k", top_k as f64, top_k > 0, "at least 1")?;
        Error::check_setting("top-p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        Error::check_setting("min-p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
        Error::check_setting(
            "the repetition penalty",
            penalty,
            penalty > 0.0 && penalty.is_finite(),
            "above 0",
        )
    }

    /// A position in `logits`, after the tokens `earlier`.
    ///
    /// # Errors
    /// If a setting is out of range, or the logits have a NaN or no finite maximum.
    pub fn choose(&self, logits: &[f32], earlier: &[u32], rng: &mut Rng) -> Result<u32> {
        self.check()?;
        let mut adjusted = try_collect(logits.iter().copied())?;
        let penalty = self.repetition_penalty as f32;
        for token in
            self.penalized(earlier).iter().map(|&token| token as usize).filter(|&token| token < logits.len())
        {
            adjusted[token] =
                if logits[token] < 0.0 { logits[token] * penalty } else { logits[token] / penalty };
        }
        for token in self.banned(earlier) {
            if let Some(logit) = adjusted.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let peak = highest(&adjusted);
        if !peak.is_finite() {
            return Err(Error::non_finite_logits(peak));
        }
        if self.temperature == 0.0 {
            return Ok(adjusted.iter().position(|&logit| logit == peak).unwrap_or(0) as u32);
        }

        let mut candidates = likeliest(&adjusted, self.top_k)?;
        let floor = f64::from(peak) + self.temperature * libm::log(self.min_p);
        let reaches_floor =
            |&(_, logit): &(u32, f32)| self.min_p == 0.0 || logit == peak || f64::from(logit) >= floor;
        // Top-p needs them all for its sum. Without it, dropping them now spares sorting them.
        if self.min_p > 0.0 && self.top_p == 1.0 {
            candidates.retain(reaches_floor);
        }
        if self.top_k < logits.len() || self.top_p < 1.0 || self.min_p > 0.0 {
            candidates.sort_unstable_by(likelier);
        }
        let mut sums = try_with_capacity(candidates.len())?;
        let mut sum = 0.0;
        for &(_, logit) in &candidates {
            sum += libm::exp(f64::from(logit - peak) / self.temperature);
            sums.push(sum);
        }
        let last = sums.partition_point(|&sum| sum < self.top_p * sums[sums.len() - 1]);
        let last = last.min(candidates.partition_point(reaches_floor).saturating_sub(1));
        let drawn = rng.uniform() * sums[last];
        Ok(candidates[sums[..last].partition_point(|&sum| sum <= drawn)].0)
    }

    /// The tokens that the repetition penalty acts on.
    pub(super) fn penalized<'a>(&self, earlier: &'a [u32]) -> &'a [u32] {
        let count = if self.repetition_penalty == 1.0 { 0 } else { self.penalty_last_n };
        &earlier[earlier.len().saturating_sub(count)..]
    }

    /// The tokens that may not come after `earlier`.
    pub(super) fn banned(&self, earlier: &[u32]) -> impl Iterator<Item = u32> {
        let size = self.no_repeat_ngram_size;
        let mut repeating = Vec::new();
        if (1..=earlier.len()).contains(&size) {
            let begun = &earlier[earlier.len() + 1 - size..];
            repeating
                .extend(earlier.windows(size).filter(|run| run.starts_with(begun)).map(|run| run[size - 1]));
        }
        self.suppressed.iter().copied().chain(repeating)
    }
}

/// NaN if any is. It keeps several maxima, so that the compiler can vectorize it.
fn highest(logits: &[f32]) -> f32 {
    let higher = |best: f32, next: f32| if next > best || next.is_nan() { next } else { best };
    let (vectors, rest) = logits.as_chunks::<16>();
    let peaks = vectors.iter().fold([f32::NEG_INFINITY; 16], |peaks, vector| {
        std::array::from_fn(|lane| higher(peaks[lane], vector[lane]))
    });
    peaks.iter().chain(rest).copied().fold(f32::NEG_INFINITY, higher)
}

fn likelier(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` likeliest tokens with their logits, or all in their own order.
fn likeliest(logits: &[f32], count: usize) -> Result<Vec<(u32, f32)>> {
    let room = count.saturating_mul(4).max(256).min(logits.len());
    let mut kept = try_with_capacity(room)?;
    // Once a few are known, nearly all others fall below the least of them.
    let mut floor = f32::NEG_INFINITY;
    for (token, &logit) in (0..).zip(logits) {
        if logit >= floor {
            kept.push((token, logit));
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
