//! Whisper's timestamp tokens: where they may stand, and how they cut a window into segments.

use std::ops::Range;

/// A stretch of a recording, and what is said in it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// In seconds from the start of the recording.
    pub start: f64,
    /// Likewise. It is the model's estimate, which may lie past the end of the recording.
    pub end: f64,
    /// Those of the text, for `Tokenizer::decode`.
    pub tokens: Vec<u32>,
}

/// The frames of a spectrogram from one timestamp to the next.
const FRAMES_PER_STEP: usize = 2;

/// Text, and its frames from the start of its window.
pub(super) struct Span {
    pub frames: Range<usize>,
    pub tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Timestamps {
    /// The token for no timestamps. All after it are timestamps, in order.
    pub none: u32,
    /// The token that ends a text. All before it are text.
    pub end: u32,
    /// The most steps before a window's first segment.
    pub max_initial: Option<usize>,
}

fn forbid(logits: &mut [f32], tokens: Range<usize>) {
    let end = tokens.end.min(logits.len());
    logits[tokens.start.min(end)..end].fill(f32::NEG_INFINITY);
}

impl Timestamps {
    /// Of a timestamp, from the start of its window. `None` for other tokens.
    fn step(&self, token: u32) -> Option<usize> {
        (token > self.none).then(|| (token - self.none - 1) as usize)
    }

    /// Rules out what cannot follow `tokens`. A segment is a timestamp, text and a later timestamp.
    pub fn restrict(&self, tokens: &[u32], logits: &mut [f32]) {
        let first = self.none as usize + 1;
        forbid(logits, first - 1..first);
        let is_timestamp = |token: &u32| self.step(*token).is_some();
        let latest = tokens.iter().rev().find_map(|&token| self.step(token)).unwrap_or(0);
        match tokens {
            [] => {
                forbid(logits, 0..first);
                if let Some(steps) = self.max_initial {
                    forbid(logits, first.saturating_add(steps).saturating_add(1)..usize::MAX);
                }
            }
            // A segment has ended. The next may begin at the same time.
            [.., before, last] if is_timestamp(last) && !is_timestamp(before) => {
                forbid(logits, 0..self.end as usize);
                forbid(logits, first..first + latest);
            }
            // A segment has begun.
            [.., last] if is_timestamp(last) => forbid(logits, first..usize::MAX),
            _ => forbid(logits, first..first + latest + 1),
        }

        // The probability of a timestamp is spread over many, so they compete with the other tokens as one.
        let (others, timestamps) = logits.split_at_mut(first.min(logits.len()));
        let likeliest = others.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if timestamps.iter().map(|logit| (logit - likeliest).exp()).sum::<f32>() > 1.0 {
            others.fill(f32::NEG_INFINITY);
        }
    }

    /// The segments in the `tokens` of a window that has `frames`, and how many of those frames are done with. A segment
    /// that the window's end has cut off is left for the next window.
    pub fn split(&self, tokens: &[u32], frames: usize) -> (Vec<Span>, usize) {
        let frame = |token: &u32| self.step(*token).map(|step| step * FRAMES_PER_STEP);
        let span = |frames, tokens: &[u32]| Span {
            frames,
            tokens: tokens.iter().copied().filter(|token| frame(token).is_none()).collect(),
        };
        // Two timestamps in a row end one segment and begin the next.
        let mut parts: Vec<&[u32]> =
            tokens.chunk_by(|a, b| frame(a).is_none() || frame(b).is_none()).collect();
        if parts.len() < 2 {
            let last = tokens.iter().rev().find_map(frame).filter(|&last| last > 0);
            return (vec![span(0..last.unwrap_or(frames - frames % FRAMES_PER_STEP), tokens)], frames);
        }
        let is_finished =
            matches!(tokens, [.., before, last] if frame(before).is_none() && frame(last).is_some());
        if !is_finished {
            parts.pop();
        }
        let mut spans = Vec::new();
        for part in parts {
            let [start, end] = [part.first(), part.last()].map(|token| token.and_then(frame).unwrap_or(0));
            spans.push(span(start..end, part));
        }
        let last_end = spans.last().map_or(0, |span| span.frames.end);
        (spans, if is_finished || last_end == 0 { frames } else { last_end })
    }
}
