//! A request that is being served: how it chooses a token on the host, and what it makes of one.

use std::hash::{BuildHasher, RandomState};

use super::penalties::Earlier;
use super::request::Constraint;
use super::sampler::Choice;
use super::sequence::Sequence;
use super::{Ending, Reply, Request, TokenLogprobs, stops};
use crate::error::{Error, Result};
use crate::tensor::Rng;

/// What it brings about goes into the reply of its sequence.
pub(super) struct Job {
    pub request: Request,
    /// Stands in for a seed that the request lacks.
    own_seed: u64,
    /// The end of the text, which may be the start of a stop string.
    held: String,
    pub has_failed: bool,
}

impl Job {
    /// Gives `sequence` a new reply.
    pub fn begin(mut request: Request, sequence: &mut Sequence) -> Self {
        if request.prompt_logprobs.is_some() {
            sequence.forget();
        }
        if let (Some(decoder), Some(_)) = (&mut request.decoder, &request.constraint) {
            decoder.keep_spaces();
        }
        sequence.reply =
            Reply { prompt_tokens: sequence.tokens.len(), cached_tokens: sequence.read, ..Reply::default() };
        // The standard library keys each of its hashers anew, from the system's randomness.
        Self { request, own_seed: RandomState::new().hash_one(()), held: String::new(), has_failed: false }
    }

    /// While tokens of the prompt are still to be scored, how many of the likeliest to list with each.
    pub fn scoring(&self, reply: &Reply) -> Option<usize> {
        self.request.prompt_logprobs.filter(|_| reply.prompt_logprobs.len() + 1 < reply.prompt_tokens)
    }

    /// Ends a request for no tokens, once its prompt has been scored.
    pub fn end_if_idle(&self, reply: &mut Reply) {
        if self.request.max_tokens == 0 && self.scoring(reply).is_none() {
            reply.ending = Some(Ending::Limit);
        }
    }

    /// Whether it needs more than a device's sampler does.
    pub fn needs_host(&self) -> bool {
        let request = &self.request;
        request.logprobs.is_some() || request.constraint.is_some() || request.sampling.needs_host()
    }

    /// The random number of the next token.
    fn uniform(&self, reply: &Reply) -> f64 {
        Rng::new(self.request.seed.unwrap_or(self.own_seed)).skipped(reply.generated_tokens as u64).uniform()
    }

    fn earlier<'a>(&'a self, sequence: &'a Sequence) -> Earlier<'a> {
        Earlier {
            tokens: &sequence.tokens,
            generated: sequence.reply.generated_tokens,
            ends: &self.request.ends,
        }
    }

    /// For a device's sampler. The sequence has been read to its end.
    pub fn choice<'a>(&'a self, sequence: &'a Sequence) -> Choice<'a> {
        let sampling = &self.request.sampling;
        Choice {
            logits: sequence.logits.as_ref().expect("it has been read"),
            sampling,
            penalized: sampling.penalized(&sequence.tokens),
            banned: sampling.banned(self.earlier(sequence)),
            uniform: self.uniform(&sequence.reply),
        }
    }

    /// Chooses the token after `sequence` from its `logits`, and adds it.
    pub fn advance(&mut self, sequence: &mut Sequence, logits: &[f32]) -> Result<u32> {
        let token = self.choose(sequence, logits)?;
        let logprobs = self.request.logprobs.map(|top| TokenLogprobs::of(token, logits, top)).transpose()?;
        self.take(token, &mut sequence.reply)?;
        if sequence.reply.ending != Some(Ending::EndToken) {
            sequence.reply.logprobs.extend(logprobs);
        }
        sequence.extend(&[token]);
        Ok(token)
    }

    fn choose(&mut self, sequence: &Sequence, logits: &[f32]) -> Result<u32> {
        let mut logits = self.request.sampling.adjusted(logits, self.earlier(sequence))?;
        let mut uniform = self.uniform(&sequence.reply);
        let Request { sampling, ends, constraint, .. } = &mut self.request;
        let Some(constraint) = constraint else { return sampling.draw(&logits, uniform) };
        // Checking one token costs far less than a mask. Drawing again under the mask only after a refusal gives the same
        // distribution, unless a cutoff depends on which tokens are left.
        if !sampling.has_cutoffs(logits.len()) {
            let token = sampling.draw(&logits, uniform)?;
            let is_allowed =
                if ends.contains(&token) { constraint.can_end()? } else { constraint.allows(token)? };
            if is_allowed {
                return Ok(token);
            }
            uniform = Rng::new(uniform.to_bits()).uniform();
        }
        mask(&mut logits, &mut **constraint, ends)?;
        sampling.draw(&logits, uniform)
    }

    /// Notes a token that has been chosen, and ends the reply if it is the last.
    pub fn take(&mut self, token: u32, reply: &mut Reply) -> Result<()> {
        let mut ending = None;
        if self.request.ends.contains(&token) {
            ending = Some(Ending::EndToken);
        } else {
            if let Some(constraint) = &mut self.request.constraint
                && constraint.push(token)?
            {
                ending = Some(Ending::GuideComplete);
            }
            if let Some(decoder) = &mut self.request.decoder {
                let piece = decoder.push(token)?;
                self.add_text(&piece, reply);
            }
        }
        reply.generated_tokens += 1;
        if reply.generated_tokens >= self.request.max_tokens {
            ending = ending.or(Some(Ending::Limit));
        }
        if ending.is_some() {
            self.flush(reply)?;
        }
        // A stop string goes first, but an end token must stay known as one.
        reply.ending = if ending == Some(Ending::EndToken) { ending } else { reply.ending.or(ending) };
        Ok(())
    }

    fn add_text(&mut self, piece: &str, reply: &mut Reply) {
        self.held.push_str(piece);
        if let Some(stop) =
            stops::settle(&mut self.held, &mut reply.text, &self.request.sampling.stop_strings)
        {
            reply.stop_string = Some(stop.to_owned());
            reply.ending = Some(Ending::StopString);
        }
    }

    /// Gives out the text that has been held back, now that no more comes.
    fn flush(&mut self, reply: &mut Reply) -> Result<()> {
        if let (Some(decoder), None) = (&mut self.request.decoder, &reply.stop_string) {
            let piece = decoder.finish()?;
            self.add_text(&piece, reply);
            reply.text.push_str(&std::mem::take(&mut self.held));
        }
        Ok(())
    }

    /// Ends it after an error. The text of its tokens is still whole.
    pub fn fail(&mut self, reply: &mut Reply) {
        self.has_failed = true;
        // The first error is the one to report.
        self.flush(reply).ok();
        reply.ending = None;
    }
}

/// Bans what the constraint does not allow. An end token is allowed where the text may end, whatever it spells.
fn mask(logits: &mut [f32], constraint: &mut dyn Constraint, ends: &[u32]) -> Result<()> {
    let can_end = constraint.can_end()?;
    let ends = ends.iter().map(|&end| end as usize).filter(|&end| end < logits.len());
    let ends: Vec<_> = ends.map(|end| (end, if can_end { logits[end] } else { f32::NEG_INFINITY })).collect();
    constraint.mask(logits)?;
    for (end, logit) in ends {
        logits[end] = logit;
    }
    if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) {
        return Err(Error::invalid_input(
            "the guide allows no token that the model has and the request allows",
        ));
    }
    Ok(())
}
