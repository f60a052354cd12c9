//! Optimizers from configs.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Config, Registry, also_known};
use crate::error::Result;
use crate::optim::{Optimizer, ParamGroup, Schedule, UpdateRule};

/// An optimizer whose rule is chosen at run time.
pub type DynOptimizer = Optimizer<Box<dyn UpdateRule + Send + Sync>>;

type Build = dyn Fn(&Config) -> Result<Box<dyn UpdateRule + Send + Sync>> + Send + Sync;

/// An update rule for a [`Registry`](super::Registry).
#[derive(Clone)]
pub struct OptimizerPlugin(Arc<Build>);

crate::opaque::debug_as_name!([] OptimizerPlugin);

/// The settings that every optimizer has.
#[derive(Deserialize)]
struct Common {
    learning_rate: f64,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    clip_value: Option<f64>,
    #[serde(default)]
    schedule: Schedule,
    #[serde(default)]
    groups: Vec<serde_json::Value>,
}

const COMMON: [&str; 6] = ["learning_rate", "weight_decay", "clip_norm", "clip_value", "schedule", "groups"];

impl OptimizerPlugin {
    /// From a constructor that takes the fields of the config which are not those of every optimizer. For a rule
    /// that is its own settings: `OptimizerPlugin::new(Ok::<MyRule, _>)`.
    pub fn new<C: DeserializeOwned, R: UpdateRule + Send + Sync + 'static>(
        build: impl Fn(C) -> Result<R> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |settings| Ok(Box::new(build(settings.parse()?)?))))
    }

    pub(super) fn build(&self, settings: &Config, registry: &Registry) -> Result<DynOptimizer> {
        let [common, own] = settings.split(&COMMON);
        // First, so that a misspelt common field is named as that, and not as missing.
        let rule = self.0(&own).map_err(|error| also_known(error, &COMMON))?;
        let Common { learning_rate, weight_decay, clip_norm, clip_value, schedule, groups } =
            common.parse()?;
        let mut optimizer = Optimizer::with_rule(rule, learning_rate).schedule(schedule);
        if let Some(weight_decay) = weight_decay {
            optimizer = optimizer.weight_decay(weight_decay);
        }
        if let Some(clip_norm) = clip_norm {
            optimizer = optimizer.clip_norm(clip_norm);
        }
        if let Some(clip_value) = clip_value {
            optimizer = optimizer.clip_value(clip_value);
        }
        // The groups need the model, and are checked at the first step.
        optimizer.core.check(&optimizer.rule, &[])?;
        if !groups.is_empty() {
            for config in common.get("groups")?.items() {
                optimizer = optimizer.group(group(&config, registry)?);
            }
        }
        Ok(optimizer)
    }
}

fn group(config: &Config, registry: &Registry) -> Result<ParamGroup> {
    const OPTIMIZER: [&str; 1] = ["optimizer"];
    let Ok(optimizer) = config.get("optimizer") else {
        return config.parse().map_err(|error| also_known(error, &OPTIMIZER));
    };
    if config.get("learning_rate").or_else(|_| config.get("weight_decay")).is_ok() {
        return Err(config.error("a group with an `optimizer` takes its rate and its weight decay from that"));
    }
    Ok(config.without(&OPTIMIZER).parse::<ParamGroup>()?.optimizer(registry.optimizer(&optimizer)?))
}
