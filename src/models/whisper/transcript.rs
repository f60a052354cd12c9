//! Transcribing a recording of any length, as transformers' sequential algorithm does.

use super::mel::{HOP, LogMel};
use super::timestamps::{Segment, Span, Timestamps};
use super::{SAMPLE_RATE, Whisper};
use crate::models::dims::{Batch, Seq};
use crate::models::session::Request;
use crate::models::{Generation, LanguageModel, Sampling, Tokens};
use crate::prelude::*;

/// Samples that stay within this span are silence: 8 steps of a 16-bit recording, which leaves room for dither.
const SILENCE: f32 = 8.0 / 32_768.0;

fn is_silent(samples: &[f32]) -> bool {
    let lowest = samples.iter().copied().fold(f32::INFINITY, f32::min);
    samples.iter().all(|sample| sample - lowest <= SILENCE)
}

fn seconds(frames: usize) -> f64 {
    (frames * HOP) as f64 / f64::from(SAMPLE_RATE)
}

impl Whisper {
    /// The likeliest tokens of what is said in `samples`, from -1 to 1 at [`SAMPLE_RATE`]. Without a `language`, such as
    /// `en`, it takes the one that the model's files name, or else the one that it hears at the start.
    ///
    /// A recording of more than 30 seconds gives the tokens of its [`segments`](Self::segments). Silence gives no tokens.
    ///
    /// # Errors
    /// If the model does not know the language, or a sample is not finite.
    pub fn transcribe(&self, samples: &[f32], language: Option<&str>) -> Result<Vec<u32>> {
        let is_long = samples.len() / HOP > self.window() / HOP;
        let timestamps = self.prompts.timestamps.filter(|_| is_long || self.prompts.prefers_timestamps);
        Ok(self
            .listen(samples, language, timestamps)?
            .into_iter()
            .flat_map(|segment| segment.tokens)
            .collect())
    }

    /// What is said in `samples`, in segments of about a sentence, each with its start and its end. The arguments are those
    /// of [`transcribe`](Self::transcribe).
    ///
    /// The model hears 30 seconds at a time, and each window begins where the last whole segment has ended.
    ///
    /// # Errors
    /// As for [`transcribe`](Self::transcribe), or if the model has no tokens for timestamps.
    #[doc(alias = "return_timestamps", alias = "timestamps")]
    pub fn segments(&self, samples: &[f32], language: Option<&str>) -> Result<Vec<Segment>> {
        if self.prompts.timestamps.is_none() {
            return Err(Error::unsupported(
                "the model has no timestamps, since its generation_config.json lacks `no_timestamps_token_id`",
            ));
        }
        self.listen(samples, language, self.prompts.timestamps)
    }

    /// Without timestamps, each window is one segment.
    fn listen(
        &self,
        samples: &[f32],
        language: Option<&str>,
        timestamps: Option<Timestamps>,
    ) -> Result<Vec<Segment>> {
        let mut language = self.prompts.language(language)?;
        if let Some(at) = samples.iter().position(|sample| !sample.is_finite()) {
            return Err(Error::invalid_input(format_args!(
                "sample {at} of the recording is {}",
                samples[at]
            )));
        }
        let window = self.window() / HOP;
        let log_mel = LogMel::of(samples, window, self.bands.get())?;
        let mut segments = Vec::new();
        let mut start = 0;
        while start < log_mel.frames() {
            let frames = window.min(log_mel.frames() - start);
            let heard = &samples[samples.len().min(start * HOP)..samples.len().min((start + frames) * HOP)];
            // The model would make up words for it, and a language.
            if is_silent(heard) {
                start += frames;
                continue;
            }
            let decoder = self.decoder_for(&log_mel.window(start)?)?;
            if language.is_none() {
                language = self.likeliest_language(&decoder)?;
            }
            let (spans, done) = match timestamps {
                Some(timestamps) => {
                    timestamps.split(&self.timed_tokens(&decoder, language, timestamps)?, frames)
                }
                None => {
                    (vec![Span { frames: 0..frames, tokens: self.plain_tokens(&decoder, language)? }], frames)
                }
            };
            for Span { frames, tokens } in spans.into_iter().filter(|span| !span.tokens.is_empty()) {
                segments.push(Segment {
                    start: seconds(start + frames.start),
                    end: seconds(start + frames.end),
                    tokens,
                });
            }
            start += done;
        }
        Ok(segments)
    }

    /// `None` if the model has no tokens for languages.
    fn likeliest_language(&self, decoder: &impl LanguageModel) -> Result<Option<u32>> {
        if self.prompts.languages.is_empty() {
            return Ok(None);
        }
        let start = Tokens::full_sized(sizes![Batch::size(1), Seq::size(1)], self.prompts.start);
        let logits = decoder.forward(&start).to_vec()?;
        let logit = |token: &u32| logits.get(*token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        Ok(self.prompts.languages.values().copied().max_by(|a, b| logit(a).total_cmp(&logit(b))))
    }

    /// The text of one window.
    fn plain_tokens(&self, decoder: &impl LanguageModel, language: Option<u32>) -> Result<Vec<u32>> {
        let prompts = &self.prompts;
        let prompt = prompts.prompt(language);
        let sampling = Sampling::greedy().suppress_tokens(prompts.suppressed.clone());
        let request = Request::new(decoder.context().saturating_sub(prompt.len()), sampling)
            .begin_suppress_tokens(prompts.suppressed_at_first.clone())
            .stop_at(vec![prompts.end]);
        Generation::for_request(decoder, &prompt, request)?.collect()
    }

    /// The text of one window with its timestamps. Their rules weigh the logits, so the tokens are chosen here.
    fn timed_tokens(
        &self,
        decoder: &impl LanguageModel,
        language: Option<u32>,
        timestamps: Timestamps,
    ) -> Result<Vec<u32>> {
        let prompts = &self.prompts;
        let mut unread = prompts.prompt(language);
        unread.retain(|&token| token != timestamps.none);
        let room = decoder.context().saturating_sub(unread.len());
        let mut decode = decoder.decode(decoder.context());
        let mut tokens = Vec::new();
        while tokens.len() < room {
            let len = unread.len();
            let mut logits = decode.step(&Tokens::on_any_device(unread, [1, len])?)?.to_vec()?;
            let at_first = if tokens.is_empty() { &prompts.suppressed_at_first[..] } else { &[] };
            for &token in prompts.suppressed.iter().chain(at_first) {
                if let Some(logit) = logits.get_mut(token as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
            timestamps.restrict(&tokens, &mut logits);
            let token = Sampling::greedy().choose(&logits, &tokens, &mut Rng::new(0))?;
            if token == prompts.end {
                break;
            }
            tokens.push(token);
            unread = vec![token];
        }
        Ok(tokens)
    }
}
