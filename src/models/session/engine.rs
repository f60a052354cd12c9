//! Decides what goes into each step.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::fallback;
use super::runner::{BUCKETS, MAX_ROWS, Runner};
use super::scores::Scores;
use super::sequence::Sequence;
use crate::error::Result;
use crate::models::LanguageModel;

/// Padding a step by more rows than this costs more than leaving some tokens to the next one.
const MOST_PADDING: usize = 8;

/// A model with its compiled steps.
pub(super) struct Engine {
    pub model: Arc<dyn LanguageModel>,
    /// Each thread that is in a step has taken one.
    idle: Mutex<Vec<Runner>>,
    pub is_packed: bool,
}

impl Engine {
    pub fn new(model: Arc<dyn LanguageModel>) -> Self {
        let is_packed = model.packed().is_some() && !model.device().is_gpu();
        Self { model, idle: Mutex::default(), is_packed }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Runner>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_runner<R>(&self, work: impl FnOnce(&mut Runner) -> R) -> R {
        let idle = self.idle().pop();
        let mut runner = idle.unwrap_or_else(|| Runner::new(&self.model));
        let result = work(&mut runner);
        self.idle().push(runner);
        result
    }

    pub fn warm_up(&self) -> Result<()> {
        if self.is_packed { self.with_runner(Runner::warm_up) } else { Ok(()) }
    }

    /// Reads on in sequences that are not empty, and gives the scores of those that it has read to their ends. Without
    /// `wants_scores`, it leaves each one's last token unread.
    pub fn step(&self, sequences: &mut [&mut Sequence], wants_scores: bool) -> Result<Vec<Option<Scores>>> {
        let left = usize::from(!wants_scores);
        if !self.is_packed {
            let step = |sequence: &mut &mut Sequence| {
                sequence.unread(&*self.model);
                fallback::step(&self.model, sequence, sequence.tokens.len() - left)
            };
            return sequences.iter_mut().map(step).collect();
        }
        let mut unread = Vec::new();
        for sequence in sequences.iter_mut() {
            // Scores are not kept, so they take reading the last token again.
            sequence.forget_from(sequence.tokens.len() - 1);
            unread.push(sequence.unread(&*self.model) - left);
        }
        let mut parts: Vec<_> =
            sequences.iter_mut().map(|sequence| &mut **sequence).zip(shares(&unread)).collect();
        self.with_runner(|runner| runner.read(&mut parts))
    }
}

/// How many of each sequence's `unread` tokens a step takes. Those that are decoding come first, so that a long prompt
/// holds none of them up for long, and the prompts then fill the step in their order. There are at most `MAX_ROWS`
/// sequences, so those that are decoding cannot keep a prompt out for ever.
fn shares(unread: &[usize]) -> Vec<usize> {
    let mut shares = vec![0; unread.len()];
    let decoding = unread.iter().filter(|&&count| count == 1).count();
    let wanted = unread.iter().sum::<usize>().min(MAX_ROWS);
    let above = BUCKETS.into_iter().find(|&bucket| bucket >= wanted).unwrap_or(wanted);
    let below = BUCKETS.into_iter().rfind(|&bucket| bucket <= wanted).unwrap_or(wanted);
    let mut room = if above - wanted > MOST_PADDING && below > decoding { below } else { wanted };
    for is_decoding in [true, false] {
        for (share, &count) in
            shares.iter_mut().zip(unread).filter(|(_, count)| (**count == 1) == is_decoding)
        {
            *share = count.min(room);
            room -= *share;
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::shares;

    #[test]
    fn decoding_comes_first_and_a_step_is_padded_by_little() {
        assert_eq!(shares(&[1000, 1, 5, 1]), [254, 1, 0, 1]);
        assert_eq!(shares(&[200]), [192]);
        assert_eq!(shares(&[250]), [250]);
        assert_eq!(shares(&[1; 100]), [1; 100]);
        assert_eq!(shares(&[1; 256]), [1; 256]);
        assert_eq!(shares(&[[9].as_slice(), &[1; 255]].concat())[0], 1);
    }
}
