//! Settings for some of a model's parameters.

use crate::error::{Error, Result};
use crate::module::{NamedParam, check_patterns, matches};

/// The parameters whose paths match one of some patterns, and the settings that differ for them.
///
/// A pattern is a parameter's path or that of a part which holds it, and `*` stands for any text: `head`,
/// `*.bias`, `blocks.*.attn`. One that matches nothing is an error at the step.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParamGroup {
    #[serde(rename = "paths")]
    patterns: Vec<String>,
    pub(super) learning_rate: Option<f64>,
    pub(super) weight_decay: Option<f64>,
}

impl ParamGroup {
    /// With the optimizer's own settings.
    pub fn new(patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            patterns: patterns.into_iter().map(Into::into).collect(),
            learning_rate: None,
            weight_decay: None,
        }
    }

    /// Their rate, which the schedule scales too.
    #[must_use]
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate: Some(learning_rate), ..self }
    }

    /// Their weight decay.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    pub(super) fn holds(&self, param: &NamedParam) -> bool {
        self.patterns.iter().any(|pattern| param.paths.iter().any(|path| matches(pattern, path)))
    }

    pub(super) fn check(&self, named: &[NamedParam]) -> Result<()> {
        Error::check_not_negative("a group's learning rate", self.learning_rate.unwrap_or(0.0))?;
        Error::check_not_negative("a group's weight decay", self.weight_decay.unwrap_or(0.0))?;
        check_patterns(
            &self.patterns,
            named.iter().filter(|named| !named.is_buffer).flat_map(|named| &named.paths),
        )
    }
}
