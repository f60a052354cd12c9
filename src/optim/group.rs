//! Settings for some of a model's parameters.

use std::fmt;
use std::sync::Arc;

use super::{Optimizer, Schedule, UpdateRule};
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
    #[serde(default, rename = "matrices", skip_serializing_if = "std::ops::Not::not")]
    only_matrices: bool,
    pub(super) learning_rate: Option<f64>,
    pub(super) weight_decay: Option<f64>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub(super) rule: Option<GroupRule>,
}

#[derive(Clone)]
pub(super) struct GroupRule {
    pub rule: Arc<dyn UpdateRule + Send + Sync>,
    /// Whether its optimizer had what only the outer one can have.
    had_shared_settings: bool,
}

impl ParamGroup {
    /// With the optimizer's own settings.
    pub fn new(patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            patterns: patterns.into_iter().map(Into::into).collect(),
            only_matrices: false,
            learning_rate: None,
            weight_decay: None,
            rule: None,
        }
    }

    /// Leaves out the parameters with fewer than two axes, such as biases and the gains of norms.
    #[must_use]
    pub fn matrices(self) -> Self {
        Self { only_matrices: true, ..self }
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

    /// Updates them by the rule, the rate and the weight decay of a new `optimizer`, unless the group sets the last two itself.
    /// The schedule, the clipping and the checkpoint are those of the optimizer that gets this group.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let optimizer = AdamW::new(4e-3).group(ParamGroup::new(["blocks"]).matrices().optimizer(Muon::new(0.02)));
    /// ```
    #[must_use]
    pub fn optimizer(self, optimizer: Optimizer<impl UpdateRule + Send + Sync + 'static>) -> Self {
        let Optimizer { rule, core } = optimizer;
        let had_shared_settings = core.schedule != Schedule::default()
            || core.max_norm.or(core.max_value).is_some()
            || !core.groups.is_empty()
            || core.detects_anomalies
            || core.steps > 0;
        let rule = Some(GroupRule { rule: Arc::new(rule), had_shared_settings });
        let learning_rate = self.learning_rate.or(Some(core.learning_rate));
        Self { rule, learning_rate, weight_decay: self.weight_decay.or(Some(core.weight_decay)), ..self }
    }

    pub(super) fn holds(&self, param: &NamedParam) -> bool {
        self.patterns.iter().any(|pattern| param.paths.iter().any(|path| matches(pattern, path)))
            && self.admits(param)
    }

    fn admits(&self, param: &NamedParam) -> bool {
        !param.is_buffer && (!self.only_matrices || param.slot.shape().len() >= 2)
    }

    pub(super) fn check(&self, named: &[NamedParam]) -> Result<()> {
        Error::check_not_negative("a group's learning rate", self.learning_rate.unwrap_or(0.0))?;
        Error::check_not_negative("a group's weight decay", self.weight_decay.unwrap_or(0.0))?;
        if let Some(GroupRule { rule, had_shared_settings }) = &self.rule {
            if *had_shared_settings {
                return Err(Error::unsupported(format!(
                    "a group's optimizer `{}` has a schedule, clipping, groups, steps or `detect_anomaly`; only the \
                     optimizer that holds the group can have those",
                    rule.name()
                )));
            }
            rule.check()?;
        }
        let admitted = named.iter().filter(|named| self.admits(named));
        check_patterns(&self.patterns, admitted.flat_map(|named| &named.paths))
    }
}

impl fmt::Debug for GroupRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule.built_in() {
            Some(rule) => rule.0.fmt(f),
            None => f.write_str(self.rule.name()),
        }
    }
}

/// A rule is code, so leaving it out would silently give the group another.
impl serde::Serialize for GroupRule {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("in a config, a group's `optimizer` must be a config too"))
    }
}
