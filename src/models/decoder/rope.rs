//! The rotary embedding that a config describes.

use std::collections::BTreeMap;
use std::f64::consts::TAU;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::block::Turned;
use crate::models::Seq;
use crate::models::fields::Fields;
use crate::network::Config;
use crate::nn::Positions;
use crate::prelude::*;
use crate::tensor::on_no_device;

dim!(Pairs);

/// Within this, no angle overflows an f32.
const POSITIVE: RangeInclusive<f64> = 1e-9..=1e30;
const ORIGINAL: &str = "original_max_position_embeddings";

/// A layer's rotary embedding, with the scaling that stretches its context.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    frequencies: Vec<f64>,
    /// Multiplies what is turned.
    gain: f64,
    by_length: ByLength,
    /// The positions that its scaling makes room for.
    reach: usize,
}

/// How the frequencies depend on the length of the sequence.
#[derive(Clone, Debug, PartialEq)]
enum ByLength {
    Fixed,
    /// Past the `original` context, the base grows with the length.
    Dynamic {
        factor: f64,
        original: usize,
    },
    /// Past the `original` context, these replace them.
    Long {
        frequencies: Vec<f64>,
        original: usize,
    },
}

/// Version 4 of transformers writes `rope_theta` and `rope_scaling`, and version 5 has both in `rope_parameters`.
pub(super) fn parameters(config: &Config) -> Result<Config> {
    for field in ["rope_scaling", "rope_parameters"] {
        let table: BTreeMap<String, Value> = config.or(field, BTreeMap::new())?;
        if let Some((layers, _)) = table.iter().find(|(_, value)| value.is_object()) {
            let problem = format!("a rope for one type of layer, as for `{layers}`, is not implemented");
            return Err(config.get(field)?.error(problem));
        }
        if !table.is_empty() {
            return config.get(field);
        }
    }
    Ok(Config::of("default"))
}

/// The first of two tables that has `field`, or else the second.
fn holder<'a>(field: &str, [first, second]: [&'a Config; 2]) -> Result<&'a Config> {
    Ok(if first.optional::<Value>(field)?.is_some() { first } else { second })
}

impl Rope {
    /// It turns the first `width` features of a head, pairing `i` with `i + width / 2`, by the frequencies
    /// `base^(-2 i / width)`.
    pub fn new(width: usize, base: f64) -> Self {
        let frequency = |pair: usize| libm::pow(base, -2.0 * pair as f64 / width as f64);
        Self {
            frequencies: (0..width / 2).map(frequency).collect(),
            gain: 1.0,
            by_length: ByLength::Fixed,
            reach: 0,
        }
    }

    /// That of the table `rope` in `config`, for heads of `head_width` in a model of `context` positions.
    pub(super) fn read(config: &Config, rope: &Config, head_width: usize, context: usize) -> Result<Self> {
        const SHARE: &str = "partial_rotary_factor";
        let share = holder(SHARE, [rope, config])?.number(SHARE, Some(1.0), 0.0..=1.0)?;
        let width = (head_width as f64 * share) as usize;
        if !width.is_multiple_of(2) {
            return Err(config.error(format_args!("the rope's width of {width} does not divide by 2")));
        }
        let base = holder("rope_theta", [rope, config])?.number("rope_theta", Some(10_000.0), POSITIVE)?;
        let plain = Self::new(width, base);
        let original = || holder(ORIGINAL, [config, rope])?.number(ORIGINAL, Some(context as f64), POSITIVE);
        let factor = |default| rope.number("factor", default, POSITIVE);
        // A config that gains a scaling often keeps the context that the model was trained on.
        let (scaled, reach) = match &rope.or("rope_type", rope.or("type", "default".to_owned())?)?[..] {
            "default" => (plain, 0.0),
            "linear" => (plain.stretched(factor(None)?, |_, _| 0.0), factor(None)? * original()?),
            "llama3" => {
                // Llama 3.2 states a context that is stretched, but by less than its factor.
                let is_left_alone = context as f64 <= original()?;
                let reach = if is_left_alone { factor(None)? * original()? } else { 0.0 };
                (plain.llama3(rope, factor(None)?, original()?)?, reach)
            }
            "yarn" => {
                let factor = factor(Some(context as f64 / original()?))?;
                (plain.yarn(rope, base, factor, original()?)?, factor * original()?)
            }
            "longrope" | "su" => {
                let factor = factor(Some(context as f64 / original()?))?;
                (plain.longrope(rope, factor, original()?)?, factor * original()?)
            }
            "dynamic" => {
                let factor = rope.number("factor", None, 1.0..=*POSITIVE.end())?;
                let by_length = ByLength::Dynamic { factor, original: context };
                (Self { by_length, ..plain }, factor * context as f64)
            }
            other => return Err(rope.error(format_args!("the rope scaling `{other}` is not implemented"))),
        };
        Ok(Self { reach: reach as usize, ..scaled })
    }

    /// Divides each frequency by `factor`, apart from the share that `kept` gives for its pair and itself.
    fn stretched(mut self, factor: f64, kept: impl Fn(f64, f64) -> f64) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair as f64, *frequency);
            *frequency *= kept + (1.0 - kept) / factor;
        }
        self
    }

    /// Slow turns are stretched, fast ones are kept, and those in between are blended.
    fn llama3(self, rope: &Config, factor: f64, original: f64) -> Result<Self> {
        let low = rope.number("low_freq_factor", None, POSITIVE)?;
        let high = rope.number("high_freq_factor", None, low..=*POSITIVE.end())?;
        Ok(self.stretched(factor, |_, frequency| {
            let turns = original * frequency / TAU;
            if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) }
        }))
    }

    /// Likewise, but blended by the pair's number, and with sharper attention.
    fn yarn(self, rope: &Config, base: f64, factor: f64, original: f64) -> Result<Self> {
        if base <= 1.0 {
            return Err(rope.error(format_args!("`rope_theta` must be above 1 for YaRN, but is {base}")));
        }
        let pairs = self.frequencies.len() as f64;
        let pair_that_turns = |field, default| -> Result<f64> {
            Ok(pairs * libm::log(original / (rope.number(field, Some(default), POSITIVE)? * TAU))
                / libm::log(base))
        };
        let mut first = pair_that_turns("beta_fast", 32.0)?;
        let mut last = pair_that_turns("beta_slow", 1.0)?;
        if rope.or("truncate", true)? {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        let span = if first == last { 0.001 } else { last - first };

        let gain = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
        let gain = match [rope.or("mscale", 0.0)?, rope.or("mscale_all_dim", 0.0)?] {
            [0.0, _] | [_, 0.0] => gain(1.0),
            [above, below] => gain(above) / gain(below),
        };
        let gain = rope.number("attention_factor", Some(gain), POSITIVE)?;
        Ok(Self { gain, ..self.stretched(factor, |pair, _| 1.0 - ((pair - first) / span).clamp(0.0, 1.0)) })
    }

    /// Each frequency has a divisor of its own, and another for long sequences.
    fn longrope(self, rope: &Config, factor: f64, original: f64) -> Result<Self> {
        let pairs = self.frequencies.len();
        let divided = |field| -> Result<Vec<f64>> {
            let is_valid =
                |list: &Vec<f64>| list.len() == pairs && list.iter().all(|it| POSITIVE.contains(it));
            let divisors = rope.checked(field, None, &format!("{pairs} numbers above 0"), is_valid)?;
            Ok(self
                .frequencies
                .iter()
                .zip(divisors)
                .map(|(frequency, divisor)| frequency / divisor)
                .collect())
        };
        let frequencies = divided("short_factor")?;
        let by_length = match divided("long_factor")? {
            long if long == frequencies => ByLength::Fixed,
            long => ByLength::Long { frequencies: long, original: original as usize },
        };
        let gain = if factor <= 1.0 { 1.0 } else { (1.0 + libm::log(factor) / libm::log(original)).sqrt() };
        Ok(Self {
            frequencies,
            gain: rope.number("attention_factor", Some(gain), POSITIVE)?,
            by_length,
            reach: 0,
        })
    }

    /// The features that it turns.
    pub(super) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// What it stretches the context of a config to.
    pub(super) fn context(&self, context: usize) -> usize {
        context.max(self.reach)
    }

    /// The length past which all positions turn in another way.
    pub(super) fn threshold(&self) -> Option<usize> {
        if let ByLength::Long { original, .. } = self.by_length { Some(original) } else { None }
    }

    /// The length past which the frequencies change with each token.
    pub(super) fn stretches_from(&self) -> Option<usize> {
        if let ByLength::Dynamic { original, .. } = self.by_length { Some(original) } else { None }
    }

    pub(super) fn at(&self, positions: &Positions) -> Rotation<Turned> {
        let column = |numbers: &crate::graph::Node| {
            Tensor::<shape![Seq], u32>::wrap(numbers.expand(positions.indices.shape()).squeeze(&[0]))
                .cast::<f32>()
                .unsqueeze::<1>()
        };
        let usual = table(self.frequencies.iter().copied());
        let angles = match self.by_length {
            ByLength::Fixed => column(&positions.indices) * usual,
            ByLength::Long { ref frequencies, original } => {
                let lengths = column(&positions.lengths);
                let lengths =
                    positions.final_length.map_or(lengths.clone(), |len| lengths * 0.0 + len as f32);
                let is_long = lengths.gt(original as f32);
                column(&positions.indices) * is_long.select(table(frequencies.iter().copied()), usual)
            }
            ByLength::Dynamic { factor, original } => {
                let excess = (column(&positions.lengths) / original as f32 - 1.0).relu();
                let last = self.frequencies.len().saturating_sub(1).max(1) as f64;
                let exponents = table((0..self.frequencies.len()).map(|pair| -(pair as f64) / last));
                column(&positions.indices) * ((excess * factor as f32 + 1.0).pow(exponents) * usual)
            }
        };
        let rotation = Rotation::by_angles(&angles, Pairing::HalfSplit);
        if self.gain == 1.0 { rotation } else { rotation.scaled(self.gain) }
    }
}

fn table(values: impl ExactSizeIterator<Item = f64>) -> Tensor<shape![Pairs]> {
    let len = values.len();
    on_no_device(values.map(|value| value as f32).collect(), &[len])
}
