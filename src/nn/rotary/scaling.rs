//! The frequencies of a rope, and the schemes that stretch a model's context by changing them.

use std::f64::consts::TAU;

use crate::error::{Error, Result};

/// A scheme for [`Rotary::with_scaling`](super::Rotary::with_scaling), with the names and the meaning that it has in
/// transformers. `original_context` is the length that the model was trained on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// All frequencies are divided.
    Linear {
        /// The divisor.
        factor: f64,
    },
    /// Low frequencies are divided, high ones are kept, and those in between are blended.
    Llama3 {
        /// The divisor.
        factor: f64,
        /// The length over which a pair's turns are counted.
        original_context: usize,
        /// A pair with fewer turns is divided in full.
        low_freq_factor: f64,
        /// A pair with more turns is kept.
        high_freq_factor: f64,
    },
    /// YaRN: likewise, but blended by the pair's number, and with sharper attention.
    Yarn {
        /// The divisor.
        factor: f64,
        /// The length over which a pair's turns are counted.
        original_context: usize,
        /// A pair with more turns is kept. It is usually 32.
        beta_fast: f64,
        /// A pair with fewer turns is divided in full. It is usually 1.
        beta_slow: f64,
        /// Whether the blend begins and ends at whole pairs, as it usually does.
        truncate: bool,
        /// Multiplies what is turned. It is usually `1 + 0.1 ln(factor)`.
        attention_factor: f64,
    },
    /// Dynamic NTK scaling: past the original context, the base grows with the length of the sequence.
    Dynamic {
        /// How fast the base grows.
        factor: f64,
        /// Up to this length nothing changes.
        original_context: usize,
    },
    /// Only the fastest pairs turn, as in Gemma 4. Unlike in a [partial](super::Rotary::partial) rope, they keep the
    /// frequencies and the partners that they have in a whole head.
    Proportional {
        /// How many turn.
        pairs: usize,
        /// The divisor of their frequencies.
        factor: f64,
    },
    /// LongRoPE: each pair has a divisor of its own, and another one in long sequences.
    LongRope {
        /// The divisors in a sequence within the original context.
        short_factor: Vec<f64>,
        /// The divisors in a longer one.
        long_factor: Vec<f64>,
        /// The length of the longest short sequence.
        original_context: usize,
        /// Multiplies what is turned.
        attention_factor: f64,
    },
}

/// The angle by which each pair turns from one position to the next.
#[derive(Clone, Debug)]
pub(super) struct Frequencies {
    pub usual: Vec<f64>,
    pub by_length: ByLength,
    pub attention_factor: f64,
    base: f64,
}

/// How the frequencies depend on the length of the sequence.
#[derive(Clone, Debug)]
pub(super) enum ByLength {
    Fixed,
    Dynamic { factor: f64, original_context: usize },
    Long { frequencies: Vec<f64>, original_context: usize },
}

fn require_positive(numbers: &[(&'static str, f64)]) -> Result<()> {
    for &(name, number) in numbers {
        Error::check_setting(name, number, number > 0.0 && number.is_finite(), "above 0")?;
    }
    Ok(())
}

impl Frequencies {
    pub fn new(rotary_dim: usize, base: f64) -> Self {
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / rotary_dim as f64);
        let usual = (0..rotary_dim / 2).map(frequency).collect();
        Self { usual, by_length: ByLength::Fixed, attention_factor: 1.0, base }
    }

    /// Replaces each frequency by what `change` gives for its pair's number and itself.
    pub fn change(&mut self, change: impl Fn(f64, f64) -> f64) {
        let change_all = |frequencies: &mut [f64]| {
            for (pair, frequency) in frequencies.iter_mut().enumerate() {
                *frequency = change(pair as f64, *frequency);
            }
        };
        change_all(&mut self.usual);
        if let ByLength::Long { frequencies, .. } = &mut self.by_length {
            change_all(frequencies);
        }
    }

    pub fn scale(&mut self, scaling: &RopeScaling) -> Result<()> {
        match *scaling {
            RopeScaling::Linear { factor } => self.divide(factor, |_, _| 0.0),
            RopeScaling::Proportional { pairs, factor } => {
                self.change(|pair, frequency| if pair < pairs as f64 { frequency } else { 0.0 });
                self.divide(factor, |_, _| 0.0)
            }
            RopeScaling::Llama3 { factor, original_context, low_freq_factor, high_freq_factor } => {
                self.llama3(factor, original_context as f64, low_freq_factor, high_freq_factor)
            }
            RopeScaling::Yarn {
                factor,
                original_context,
                beta_fast,
                beta_slow,
                truncate,
                attention_factor,
            } => {
                self.sharpen(attention_factor)?;
                self.yarn(factor, original_context as f64, [beta_fast, beta_slow], truncate)
            }
            RopeScaling::Dynamic { factor, original_context } => {
                require_positive(&[
                    ("a rope's factor", factor),
                    ("the original context", original_context as f64),
                ])?;
                self.depend_on_length(ByLength::Dynamic { factor, original_context })
            }
            RopeScaling::LongRope {
                ref short_factor,
                ref long_factor,
                original_context,
                attention_factor,
            } => {
                self.sharpen(attention_factor)?;
                let (short, long) = (self.divided_by(short_factor)?, self.divided_by(long_factor)?);
                if long != short {
                    self.depend_on_length(ByLength::Long { frequencies: long, original_context })?;
                }
                self.usual = short;
                Ok(())
            }
        }
    }

    /// Divides each frequency by `factor`, apart from the share that `kept` gives for its pair's number and itself.
    fn divide(&mut self, factor: f64, kept: impl Fn(f64, f64) -> f64) -> Result<()> {
        require_positive(&[("a rope's factor", factor)])?;
        self.change(|pair, frequency| {
            let kept = kept(pair, frequency);
            frequency * (kept + (1.0 - kept) / factor)
        });
        Ok(())
    }

    fn llama3(&mut self, factor: f64, original_context: f64, low: f64, high: f64) -> Result<()> {
        require_positive(&[("the original context", original_context), ("`low_freq_factor`", low)])?;
        Error::check_setting("`high_freq_factor`", high, high >= low, "at least `low_freq_factor`")?;
        self.divide(factor, |_, frequency| {
            let turns = original_context * frequency / TAU;
            if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) }
        })
    }

    fn yarn(
        &mut self,
        factor: f64,
        original_context: f64,
        [fast, slow]: [f64; 2],
        truncate: bool,
    ) -> Result<()> {
        require_positive(&[
            ("the original context", original_context),
            ("`beta_fast`", fast),
            ("`beta_slow`", slow),
        ])?;
        Error::check_setting("a rope's base", self.base, self.base > 1.0, "above 1 for YaRN")?;
        let pairs = self.usual.len() as f64;
        let pair_with =
            |turns: f64| pairs * libm::log(original_context / (turns * TAU)) / libm::log(self.base);
        let (mut first, mut last) = (pair_with(fast), pair_with(slow));
        if truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let span = if first == last { 0.001 } else { last - first };
        self.divide(factor, |pair, _| 1.0 - ((pair - first) / span).clamp(0.0, 1.0))
    }

    fn divided_by(&self, divisors: &[f64]) -> Result<Vec<f64>> {
        let (pairs, given) = (self.usual.len(), divisors.len());
        if given != pairs {
            return Err(Error::custom(format_args!("the rope turns {pairs} pairs, but has {given} factors")));
        }
        for &divisor in divisors {
            require_positive(&[("a rope's factor", divisor)])?;
        }
        Ok(self.usual.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect())
    }

    fn sharpen(&mut self, attention_factor: f64) -> Result<()> {
        require_positive(&[("`attention_factor`", attention_factor)])?;
        self.attention_factor *= attention_factor;
        Ok(())
    }

    fn depend_on_length(&mut self, by_length: ByLength) -> Result<()> {
        if !matches!(self.by_length, ByLength::Fixed) {
            return Err(Error::custom("a rope can have only one scaling that depends on the length"));
        }
        self.by_length = by_length;
        Ok(())
    }
}
