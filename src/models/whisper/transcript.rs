//! Transcribing a recording of any length.

use super::{Whisper, mel};
use crate::models::dims::{Batch, Seq};
use crate::models::session::Request;
use crate::models::{Generation, Sampling, Tokens};
use crate::prelude::*;

/// The samples over which loudness is taken: a fifth of a second, which is longer than the gaps within a word.
const PAUSE: usize = 20 * mel::HOP;

/// Samples that stay within this span are silence: 8 steps of a 16-bit recording, which leaves room for dither.
const SILENCE: f32 = 8.0 / 32_768.0;

fn is_silent(samples: &[f32]) -> bool {
    let lowest = samples.iter().copied().fold(f32::INFINITY, f32::min);
    samples.iter().all(|sample| sample - lowest <= SILENCE)
}

/// How many of the samples go into the next window: all, or those up to the quietest moment in its last third.
fn next_cut(samples: &[f32], window: usize) -> usize {
    if samples.len() <= window {
        return samples.len();
    }
    let pause = PAUSE.min(window / 4);
    let loudness =
        |start: usize| samples[start..start + pause].iter().map(|sample| sample * sample).sum::<f32>();
    let starts =
        (window * 2 / 3..=window - pause).rev().step_by(mel::HOP).map(|start| (loudness(start), start));
    starts.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(window, |(_, start)| start + pause / 2)
}

impl Whisper {
    /// The likeliest tokens of what is said in `samples`, from -1 to 1 at [`SAMPLE_RATE`](super::SAMPLE_RATE). Without a
    /// `language`, such as `en`, it takes the one that the model's files name, or else the one that it hears at the start.
    ///
    /// A recording of more than 30 seconds is cut at its pauses, and each part is heard on its own. A silent part gives no tokens.
    ///
    /// # Errors
    /// If the model does not know the language, or a sample is not finite.
    pub fn transcribe(&self, mut samples: &[f32], language: Option<&str>) -> Result<Vec<u32>> {
        let prompts = &self.prompts;
        let mut language = prompts.language(language)?;
        if let Some(at) = samples.iter().position(|sample| !sample.is_finite()) {
            return Err(Error::invalid_input(format_args!(
                "sample {at} of the recording is {}",
                samples[at]
            )));
        }
        let capacity = self.decoder.max_positions.get();
        let mut tokens = Vec::new();
        while !samples.is_empty() {
            let (part, rest) = samples.split_at(next_cut(samples, self.window()));
            samples = rest;
            // The model would make up words for it, and a language.
            if is_silent(part) {
                continue;
            }
            let decoder = self.decoder_for(&self.log_mel(&[part])?)?;
            if language.is_none() && !prompts.languages.is_empty() {
                let start = Tokens::full_sized(sizes![Batch::size(1), Seq::size(1)], prompts.start);
                let logits = decoder.forward(&start).to_vec()?;
                let logit = |token: &u32| logits.get(*token as usize).copied().unwrap_or(f32::NEG_INFINITY);
                language = prompts.languages.values().copied().max_by(|a, b| logit(a).total_cmp(&logit(b)));
            }
            let prompt = prompts.prompt(language);
            let sampling = Sampling::greedy().suppress_tokens(prompts.suppressed.clone());
            let request = Request::new(capacity.saturating_sub(prompt.len()), sampling)
                .begin_suppress_tokens(prompts.suppressed_at_first.clone())
                .stop_at(vec![prompts.end]);
            for token in Generation::for_request(&decoder, &prompt, request)? {
                tokens.push(token?);
            }
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::next_cut;

    #[test]
    fn a_long_recording_is_cut_in_a_pause() {
        let mut samples = vec![0.5; 700_000];
        // One is too early, and one is a gap within a word.
        for pause in [100_000..110_000, 400_000..403_200, 470_000..470_800] {
            samples[pause].fill(0.0);
        }
        assert_eq!(next_cut(&samples, 480_000), 401_600);
        assert_eq!(next_cut(&samples[..480_000], 480_000), 480_000);
    }
}
