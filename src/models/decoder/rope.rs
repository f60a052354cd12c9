//! The rotary embedding that a config describes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::nn::RopeScaling;
use crate::prelude::*;

/// Within this, no angle overflows an f32.
const POSITIVE: RangeInclusive<f64> = 1e-9..=1e30;
const ORIGINAL: &str = "original_max_position_embeddings";

/// What a config says of a layer's [`Rotary`].
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    rotary_dim: usize,
    base: f64,
    scaling: Option<RopeScaling>,
    /// The positions that its scaling makes room for.
    reach: usize,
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

impl<D: Dim> Rotary<D> {
    /// The rope of a `config.json` of transformers 4 or 5: its base, its scaling and its `partial_rotary_factor`.
    ///
    /// # Errors
    /// If `max_position_embeddings` is missing, a number is out of range, or the scaling is not implemented.
    pub fn from_config(config: &Config, head_dim: Size<D>) -> Result<Self> {
        let size = head_dim.get();
        Error::check_setting("`head_dim`", size as f64, size <= limits::HEAD_DIM, "at most 16384")?;
        config.only("rope_interleaved", &[false.into()])?;
        let context = config.number("max_position_embeddings", None, 1..=limits::CONTEXT)?;
        Rope::read(config, &parameters(config)?, size, context)?.rotary(head_dim)
    }
}

impl Rope {
    /// It turns the first `rotary_dim` features of a head, pairing `i` with `i + rotary_dim / 2`, by the frequencies
    /// `base^(-2 i / rotary_dim)`.
    pub fn new(rotary_dim: usize, base: f64) -> Self {
        Self { rotary_dim, base, scaling: None, reach: 0 }
    }

    /// That of the table `rope` in `config`, for heads of `head_dim` in a model of `context` positions.
    pub(super) fn read(config: &Config, rope: &Config, head_dim: usize, context: usize) -> Result<Self> {
        const SHARE: &str = "partial_rotary_factor";
        let share = holder(SHARE, [rope, config])?.number(SHARE, Some(1.0), 0.0..=1.0)?;
        let turned = (head_dim as f64 * share) as usize;
        let kind: String = rope.or("rope_type", rope.or("type", "default".to_owned())?)?;
        let (pairs, rotary_dim) = (turned / 2, if kind == "proportional" { head_dim } else { turned });
        if !rotary_dim.is_multiple_of(2) {
            return Err(config.error(format_args!("the rope's width of {rotary_dim} does not divide by 2")));
        }
        let base = holder("rope_theta", [rope, config])?.number("rope_theta", Some(10_000.0), POSITIVE)?;
        let original = || {
            holder(ORIGINAL, [config, rope])?.number(ORIGINAL, Some(context as f64), 1.0..=*POSITIVE.end())
        };
        let factor = |default| rope.number("factor", default, POSITIVE);
        // A config that gains a scaling often keeps the context that the model was trained on.
        let (scaling, reach) = match &kind[..] {
            "default" => return Ok(Self::new(rotary_dim, base)),
            "linear" => (RopeScaling::Linear { factor: factor(None)? }, factor(None)? * original()?),
            "proportional" => (RopeScaling::Proportional { pairs, factor: factor(Some(1.0))? }, 0.0),
            "llama3" => {
                // Llama 3.2 states a context that is stretched, but by less than its factor.
                let is_left_alone = context as f64 <= original()?;
                let reach = if is_left_alone { factor(None)? * original()? } else { 0.0 };
                (llama3(rope, factor(None)?, original()?)?, reach)
            }
            "yarn" => {
                let factor = factor(Some(context as f64 / original()?))?;
                (yarn(rope, base, factor, original()?)?, factor * original()?)
            }
            "longrope" | "su" => {
                let factor = factor(Some(context as f64 / original()?))?;
                (longrope(rope, pairs, factor, original()?)?, factor * original()?)
            }
            "dynamic" => {
                let factor = rope.number("factor", None, 1.0..=*POSITIVE.end())?;
                (RopeScaling::Dynamic { factor, original_context: context }, factor * context as f64)
            }
            other => return Err(rope.error(format_args!("the rope scaling `{other}` is not implemented"))),
        };
        Ok(Self { rotary_dim, base, scaling: Some(scaling), reach: reach as usize })
    }

    /// The layer, for heads of at least [`rotary_dim`](Self::rotary_dim) features.
    pub(super) fn rotary<D: Dim>(&self, head_dim: Size<D>) -> Result<Rotary<D>> {
        let rotary = Rotary::partial(head_dim, self.rotary_dim, self.base, Pairing::HalfSplit);
        match &self.scaling {
            Some(scaling) => rotary.with_scaling(scaling),
            None => Ok(rotary),
        }
    }

    /// The features that it turns.
    pub(super) fn rotary_dim(&self) -> usize {
        self.rotary_dim
    }

    /// What it stretches the context of a config to.
    pub(super) fn context(&self, context: usize) -> usize {
        context.max(self.reach)
    }
}

fn llama3(rope: &Config, factor: f64, original: f64) -> Result<RopeScaling> {
    let low_freq_factor = rope.number("low_freq_factor", None, POSITIVE)?;
    let high_freq_factor = rope.number("high_freq_factor", None, low_freq_factor..=*POSITIVE.end())?;
    Ok(RopeScaling::Llama3 { factor, original_context: original as usize, low_freq_factor, high_freq_factor })
}

fn yarn(rope: &Config, base: f64, factor: f64, original: f64) -> Result<RopeScaling> {
    if base <= 1.0 {
        return Err(rope.error(format_args!("`rope_theta` must be above 1 for YaRN, but is {base}")));
    }
    let gain = |weight: f64| 1.0 + 0.1 * weight * libm::log(factor.max(1.0));
    let implied = match [rope.or("mscale", 0.0)?, rope.or("mscale_all_dim", 0.0)?] {
        [0.0, _] | [_, 0.0] => gain(1.0),
        [above, below] => gain(above) / gain(below),
    };
    Ok(RopeScaling::Yarn {
        factor,
        original_context: original as usize,
        beta_fast: rope.number("beta_fast", Some(32.0), POSITIVE)?,
        beta_slow: rope.number("beta_slow", Some(1.0), POSITIVE)?,
        truncate: rope.or("truncate", true)?,
        attention_factor: rope.number("attention_factor", Some(implied), POSITIVE)?,
    })
}

fn longrope(rope: &Config, pairs: usize, factor: f64, original: f64) -> Result<RopeScaling> {
    let is_valid = |list: &Vec<f64>| list.len() == pairs && list.iter().all(|it| POSITIVE.contains(it));
    let divisors = |field| rope.checked(field, None, &format!("{pairs} numbers above 0"), is_valid);
    let implied = if factor <= 1.0 { 1.0 } else { (1.0 + libm::log(factor) / libm::log(original)).sqrt() };
    Ok(RopeScaling::LongRope {
        short_factor: divisors("short_factor")?,
        long_factor: divisors("long_factor")?,
        original_context: original as usize,
        attention_factor: rope.number("attention_factor", Some(implied), POSITIVE)?,
    })
}
