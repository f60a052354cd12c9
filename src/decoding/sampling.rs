//! Choosing a token from a model's logits.

use super::penalties::Earlier;
use super::stops;
use crate::error::{Error, Result};
use crate::tensor::Rng;

/// How the next token is chosen. As in transformers, the order is the biases, the penalties, the bans, the temperature, top-k,
/// top-p, min-p, typical-p, and the epsilon and eta cutoffs.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Each acts on the last token of its run, where the others have just come.
    pub(super) biases: Vec<(Vec<u32>, f32)>,
    pub(super) repetition_penalty: f64,
    pub(super) penalty_last_n: usize,
    pub(super) presence_penalty: f64,
    pub(super) frequency_penalty: f64,
    pub(super) no_repeat_ngram_size: usize,
    pub(super) bad_words: Vec<Vec<u32>>,
    pub(super) suppressed: Vec<u32>,
    pub(super) min_new_tokens: usize,
    pub(super) temperature: f64,
    pub(super) top_k: usize,
    pub(super) top_p: f64,
    pub(super) min_p: f64,
    pub(super) typical_p: f64,
    pub(super) epsilon_cutoff: f64,
    pub(super) eta_cutoff: f64,
    /// A minimum that counts the prompt too, as a model's files may state.
    pub(crate) min_length: usize,
    /// These two are set on a request. They lie here because a model's files may state them too.
    pub(crate) suppressed_at_first: Vec<u32>,
    pub(crate) stop_strings: Vec<String>,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// Among all tokens, by their logits divided by `temperature`. Higher is bolder, and 0 is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self {
            biases: Vec::new(),
            repetition_penalty: 1.0,
            penalty_last_n: usize::MAX,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            no_repeat_ngram_size: 0,
            bad_words: Vec::new(),
            suppressed: Vec::new(),
            min_new_tokens: 0,
            temperature,
            top_k: usize::MAX,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
            min_length: 0,
            suppressed_at_first: Vec::new(),
            stop_strings: Vec::new(),
        }
    }

    /// The same settings, such as a model's own, at another temperature.
    #[must_use]
    pub fn with_temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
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

    /// Of those, only among the ones whose surprise is nearest to the entropy, until their probabilities reach this sum.
    #[must_use]
    pub fn typical_p(self, typical_p: f64) -> Self {
        Self { typical_p, ..self }
    }

    /// Of those, only among the ones with at least this probability, or else the likeliest.
    #[must_use]
    pub fn epsilon_cutoff(self, epsilon_cutoff: f64) -> Self {
        Self { epsilon_cutoff, ..self }
    }

    /// The same with the lower of `eta` and `sqrt(eta) * exp(-entropy)`.
    #[must_use]
    pub fn eta_cutoff(self, eta: f64) -> Self {
        Self { eta_cutoff: eta, ..self }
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

    /// Never a token that would complete one of these runs. An end token alone is no bad word.
    #[must_use]
    #[doc(alias = "bad_words_ids")]
    pub fn bad_words(self, bad_words: Vec<Vec<u32>>) -> Self {
        Self { bad_words, ..self }
    }

    /// Never one of the request's end tokens before the reply has so many others.
    #[must_use]
    #[doc(alias = "min_tokens")]
    pub fn min_new_tokens(self, min_new_tokens: usize) -> Self {
        Self { min_new_tokens, min_length: 0, ..self }
    }

    /// Adds each number to the logit of its token, on top of any earlier biases.
    #[must_use]
    pub fn logit_bias(self, biases: impl IntoIterator<Item = (u32, f32)>) -> Self {
        self.sequence_bias(biases.into_iter().map(|(token, bias)| (vec![token], bias)).collect())
    }

    /// The same for the last token of each run, where the others have just come.
    #[must_use]
    pub fn sequence_bias(mut self, biases: Vec<(Vec<u32>, f32)>) -> Self {
        self.biases.extend(biases);
        self
    }

    /// Subtracts this from the logit of each token that the reply has. As in OpenAI's API, the prompt does not count.
    #[must_use]
    pub fn presence_penalty(self, presence_penalty: f64) -> Self {
        Self { presence_penalty, ..self }
    }

    /// Subtracts this once for each time that the reply has the token.
    #[must_use]
    pub fn frequency_penalty(self, frequency_penalty: f64) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// Divides the logit of each token that has come up by this, or multiplies a negative one.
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
        let typical_p = self.typical_p;
        Error::check_setting(
            "typical-p",
            typical_p,
            typical_p > 0.0 && typical_p <= 1.0,
            "above 0 and at most 1",
        )?;
        for (name, cutoff) in
            [("the epsilon cutoff", self.epsilon_cutoff), ("the eta cutoff", self.eta_cutoff)]
        {
            Error::check_setting(name, cutoff, (0.0..1.0).contains(&cutoff), "at least 0 and below 1")?;
        }
        Error::check_setting(
            "the repetition penalty",
            penalty,
            penalty > 0.0 && penalty.is_finite(),
            "above 0",
        )?;
        for (name, penalty) in [
            ("the presence penalty", self.presence_penalty),
            ("the frequency penalty", self.frequency_penalty),
        ] {
            Error::check_setting(name, penalty, (penalty as f32).is_finite(), "finite")?;
        }
        for &(_, bias) in &self.biases {
            Error::check_setting(
                "a logit bias",
                bias.into(),
                bias < f32::INFINITY,
                "finite or minus infinity",
            )?;
        }
        if self.runs().any(<[u32]>::is_empty) {
            return Err(Error::invalid_input("a bad word or a biased sequence must have at least one token"));
        }
        stops::check(&self.stop_strings)
    }

    /// Fails if a bias or a bad word has a token beyond the vocabulary.
    pub(super) fn check_tokens(&self, vocabulary: usize) -> Result<()> {
        match self.runs().flatten().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::unknown_token(token, vocabulary)),
            None => Ok(()),
        }
    }

    fn runs(&self) -> impl Iterator<Item = &[u32]> {
        self.biases.iter().map(|(run, _)| run).chain(&self.bad_words).map(Vec::as_slice)
    }

    /// Whether it draws among only some of the tokens.
    pub(super) fn has_cutoffs(&self, vocabulary: usize) -> bool {
        let has_nucleus = self.top_k < vocabulary || self.top_p < 1.0 || self.min_p > 0.0;
        self.temperature > 0.0 && (has_nucleus || self.has_rare_cutoffs())
    }

    fn has_rare_cutoffs(&self) -> bool {
        self.typical_p < 1.0 || self.epsilon_cutoff > 0.0 || self.eta_cutoff > 0.0
    }

    pub(super) fn counts_tokens(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Whether it has a setting that a device's sampler lacks.
    pub(super) fn needs_host(&self) -> bool {
        !self.biases.is_empty() || self.counts_tokens() || (self.temperature > 0.0 && self.has_rare_cutoffs())
    }

    /// A position in `logits`, after the tokens `earlier`, all of which count as the reply.
    ///
    /// # Errors
    /// If a setting is out of range, or the logits have a NaN or no finite maximum.
    pub fn choose(&self, logits: &[f32], earlier: &[u32], rng: &mut Rng) -> Result<u32> {
        self.check()?;
        let adjusted =
            self.adjusted(logits, Earlier { tokens: earlier, generated: earlier.len(), ends: &[] })?;
        self.draw(&adjusted, if self.temperature == 0.0 { 0.0 } else { rng.uniform() })
    }
}
