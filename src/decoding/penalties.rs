//! What a [`Sampling`] does to the logits before a draw: biases, penalties and bans.

use rustc_hash::FxHashMap;

use super::Sampling;
use crate::error::Result;
use crate::memory::try_collect;

/// What the choice of a token depends on, beside its logits.
#[derive(Clone, Copy)]
pub(super) struct Earlier<'a> {
    pub tokens: &'a [u32],
    /// So many of the last are the reply's.
    pub generated: usize,
    /// The request's end tokens.
    pub ends: &'a [u32],
}

impl Earlier<'_> {
    /// The last token of `run`, if the others have just come.
    fn would_complete(&self, run: &[u32]) -> Option<u32> {
        let (&last, start) = run.split_last()?;
        self.tokens.ends_with(start).then_some(last)
    }
}

/// How often each token occurs.
fn counts(tokens: &[u32]) -> FxHashMap<u32, u32> {
    let mut counts = FxHashMap::default();
    for &token in tokens {
        *counts.entry(token).or_default() += 1;
    }
    counts
}

impl Sampling {
    pub(super) fn adjusted(&self, logits: &[f32], earlier: Earlier) -> Result<Vec<f32>> {
        let mut logits = try_collect(logits.iter().copied())?;
        let mut change = |token: u32, new: &dyn Fn(f32) -> f32| {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = new(*logit);
            }
        };
        for (run, bias) in &self.biases {
            if let Some(token) = earlier.would_complete(run) {
                change(token, &|logit| logit + bias);
            }
        }
        let penalty = self.repetition_penalty as f32;
        for token in counts(self.penalized(earlier.tokens)).into_keys() {
            change(token, &|logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
        }
        if self.counts_tokens() {
            for (token, count) in counts(&earlier.tokens[earlier.tokens.len() - earlier.generated..]) {
                let penalty = self.presence_penalty + self.frequency_penalty * f64::from(count);
                change(token, &|logit| logit - penalty as f32);
            }
        }
        for token in self.banned(earlier) {
            change(token, &|_| f32::NEG_INFINITY);
        }
        Ok(logits)
    }

    /// The tokens that the repetition penalty acts on.
    pub(super) fn penalized<'a>(&self, earlier: &'a [u32]) -> &'a [u32] {
        let count = if self.repetition_penalty == 1.0 { 0 } else { self.penalty_last_n };
        &earlier[earlier.len().saturating_sub(count)..]
    }

    /// The tokens that may not come next.
    pub(super) fn banned(&self, earlier: Earlier) -> Vec<u32> {
        let Earlier { tokens, generated, ends } = earlier;
        let mut banned = self.suppressed.clone();
        if generated == 0 {
            banned.extend(&self.suppressed_at_first);
        }
        if generated < self.min_new_tokens || tokens.len() < self.min_length {
            banned.extend(ends);
        }
        if self.no_repeat_ngram_size > 0 {
            banned.extend(
                tokens.windows(self.no_repeat_ngram_size).filter_map(|run| earlier.would_complete(run)),
            );
        }
        let bad_words =
            self.bad_words.iter().filter(|word| !matches!(word[..], [only] if ends.contains(&only)));
        banned.extend(bad_words.filter_map(|word| earlier.would_complete(word)));
        banned
    }
}
