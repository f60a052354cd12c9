//! From the logits of a [`QuestionAnswerer`] to the text of an answer.

use std::ops::Range;

use super::{Offset, QuestionAnswerer};
use crate::models::Tokenizer;
use crate::prelude::*;

/// The tokens of a question with its window of the passage, those that two windows share, and the most of an answer. Models
/// are usually trained and scored on SQuAD with these.
const WINDOW: usize = 384;
const OVERLAP: usize = 128;
const MAX_ANSWER: usize = 30;

/// The part of a passage that answers a question best.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// As the passage spells it.
    pub text: &'a str,
    /// Where that is in the passage.
    pub bytes: Range<usize>,
    /// The probability of its start times that of its end, within its window of the passage.
    pub score: f32,
    /// The same for the window's first token. A model that was trained on SQuAD 2 chooses that if there is no answer.
    pub no_answer_score: f32,
}

/// The probability of the token `at`, among the first token and those of the passage.
fn probability(logits: &[f32], passage: &[(usize, Range<usize>)], at: usize) -> f32 {
    let others = passage.iter().map(|&(token, _)| token).filter(|&token| token != 0);
    let total: f32 = others.chain([0]).map(|token| (logits[token] - logits[at]).exp()).sum();
    total.recip()
}

/// The best answer in one window of `text`, with the sum of its two logits.
fn best_in_window<'a>(
    text: &'a str,
    offsets: &[Option<Offset>],
    starts: &[f32],
    ends: &[f32],
) -> Option<(f32, Answer<'a>)> {
    let mut passage = Vec::new();
    for (token, offset) in offsets.iter().enumerate() {
        if let Some(Offset { text: 1, bytes }) = offset {
            passage.push((token, bytes.clone()));
        }
    }
    let mut best: Option<(f32, Answer)> = None;
    for (place, (start, first)) in passage.iter().enumerate() {
        for (end, last) in passage[place..].iter().take(MAX_ANSWER) {
            let logit = starts[*start] + ends[*end];
            if best.as_ref().is_some_and(|(highest, _)| logit <= *highest) {
                continue;
            }
            // Many tokenizers count the space before a word to it.
            let spaced = text.get(first.start..last.end).unwrap_or_default();
            let (answer, from) = (spaced.trim(), last.end - spaced.trim_start().len());
            if answer.is_empty() {
                continue;
            }
            let score = |start, end| probability(starts, &passage, start) * probability(ends, &passage, end);
            let bytes = from..from + answer.len();
            best = Some((
                logit,
                Answer { text: answer, bytes, score: score(*start, *end), no_answer_score: score(0, 0) },
            ));
        }
    }
    best
}

impl QuestionAnswerer {
    /// The span of up to 30 tokens of `passage` whose logits for the start and the end have the highest sum, or `None` if
    /// the passage has no words. One of any length is read in overlapping windows of 384 tokens, with the question in each.
    ///
    /// # Errors
    /// If the question alone fills a window, or the tokenizer or the model fails.
    pub fn answer<'a>(
        &self,
        tokenizer: &Tokenizer,
        question: &str,
        passage: &'a str,
    ) -> Result<Option<Answer<'a>>> {
        let mut best: Option<(f32, Answer)> = None;
        for window in tokenizer.encode_windows(question, passage, WINDOW.min(self.context()), OVERLAP)? {
            let window = window?;
            let (starts, ends) = self.forward(&window);
            eval((&starts, &ends))?;
            // Probabilities would not do: each window has a likeliest span, even one without the answer.
            if let Some((logit, answer)) =
                best_in_window(passage, &window.offsets[0], &starts.to_vec()?, &ends.to_vec()?)
                && best.as_ref().is_none_or(|(highest, _)| logit > *highest)
            {
                best = Some((logit, answer));
            }
        }
        Ok(best.map(|(_, answer)| answer))
    }
}
