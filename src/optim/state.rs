//! What an optimizer remembers, and how a checkpoint holds it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Core, Schedule, UpdateRule};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::ir::DType;
use crate::module::NamedParam;
use crate::module::weights::{Matching, RESERVED};
use crate::tensor::on_cpu;

/// Of one parameter.
#[derive(Clone)]
pub(super) struct State {
    pub steps: u64,
    pub tensors: Vec<Node>,
}

impl State {
    /// In the type of the weights.
    pub fn initial(rule: &dyn UpdateRule, weights: &Node) -> Self {
        let state = rule.initial_state(weights.shape());
        Self {
            steps: 0,
            tensors: state.into_iter().map(|(_, tensor)| tensor.node().cast(weights.dtype())).collect(),
        }
    }
}

/// Of the whole optimizer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    rule: String,
    /// For each other rule, the parameters that it has a state for, as a checksum of their paths.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    group_rules: BTreeMap<String, u32>,
    pub steps: u64,
    learning_rate: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    group_scale: Option<f64>,
    schedule: Schedule,
}

const STEPS: &str = "step";

fn name(param: &NamedParam, part: &str) -> String {
    format!("{RESERVED}optimizer.{}.{part}", param.paths[0])
}

/// For each slot that has state: the type of that, and the tensors of its count and its state.
pub(crate) struct Found<'a>(Vec<(u64, DType, Vec<&'a Entry>)>);

/// State that has been read, and only waits to be put in place.
pub(crate) struct Staged(FxHashMap<u64, State>);

impl Summary {
    pub fn find<'a>(
        &self,
        (core, rule): (&Core, &dyn UpdateRule),
        named: &[NamedParam],
        file: &TensorFile,
        matching: &mut Matching<'a>,
    ) -> Result<Found<'a>> {
        if self.rule != rule.name() {
            let problem =
                format!("it holds the state of the optimizer `{}`, not of `{}`", self.rule, rule.name());
            return Err(Error::file(file.path(), problem + "; `load_weights` takes the weights alone"));
        }
        // A parameter that has never been stepped has none.
        let stepped = named.iter().filter(|param| file.entry(&name(param, STEPS)).is_some());
        let group_rules = core.group_rules(rule, stepped.clone());
        if group_rules != self.group_rules {
            let names = |rules: &BTreeMap<String, u32>| format!("{:?}", rules.keys().collect::<Vec<_>>());
            let problem = format!(
                "its groups have the rules {}, and this optimizer's have {}, or give them to other parameters; \
                 `load_weights` takes the weights alone",
                names(&self.group_rules),
                names(&group_rules)
            );
            return Err(Error::file(file.path(), problem));
        }
        let find = |param: &NamedParam| {
            let initial = core.rule_of(core.overrides(param), rule).initial_state(&param.slot.shape());
            let parts = [(STEPS, &[][..])]
                .into_iter()
                .chain(initial.iter().map(|(part, tensor)| (*part, tensor.node().shape())));
            (
                param.slot.id,
                param.slot.trained_dtype(),
                parts.filter_map(|(part, shape)| matching.need(&name(param, part), shape)).collect(),
            )
        };
        Ok(Found(stepped.map(find).collect()))
    }
}

impl Found<'_> {
    pub fn read(self) -> Result<Staged> {
        let read = |(slot, dtype, entries): (u64, DType, Vec<&Entry>)| {
            let steps = entries[0].read(DType::U64, false)?.array()?.get(0);
            let tensors = entries[1..].iter().map(|entry| entry.read(dtype, false)).collect::<Result<_>>()?;
            Ok((slot, State { steps, tensors }))
        };
        self.0.into_iter().map(read).collect::<Result<_>>().map(Staged)
    }
}

impl Core {
    pub(super) fn updates_of(&self, param: &NamedParam) -> u64 {
        self.states.get(&param.slot.id).map_or(0, |state| state.steps)
    }

    /// The state of a parameter that has one.
    pub(super) fn state_mut(&mut self, param: &NamedParam) -> &mut State {
        self.states.get_mut(&param.slot.id).expect("a parameter that is trained has a state")
    }

    /// Adds the state of the parameters in `named` to `tensors`.
    pub fn save(
        &self,
        rule: &dyn UpdateRule,
        named: &[NamedParam],
        tensors: &mut NamedTensors,
    ) -> Result<Summary> {
        // JSON has no NaN, so settings that a step would refuse could not be read back.
        self.check(rule, named)?;
        for (param, state) in named.iter().filter_map(|param| Some((param, self.states.get(&param.slot.id)?)))
        {
            tensors.push(name(param, STEPS), on_cpu(Array::from_vec(vec![state.steps as i64], &[])));
            let initial = self.rule_of(self.overrides(param), rule).initial_state(&param.slot.shape());
            for ((part, _), tensor) in initial.iter().zip(&state.tensors) {
                tensors.push(name(param, part), tensor.clone());
            }
        }
        let (steps, learning_rate, schedule) = (self.steps, self.learning_rate, self.schedule.clone());
        let stepped = named.iter().filter(|param| self.states.contains_key(&param.slot.id));
        let group_rules = self.group_rules(rule, stepped);
        Ok(Summary {
            rule: rule.name().to_owned(),
            group_rules,
            steps,
            learning_rate,
            group_scale: self.group_scale,
            schedule,
        })
    }

    /// As in `Summary`. Two rules may name their states alike, so the tensors alone would not show that they have changed places.
    fn group_rules<'a>(
        &self,
        own: &dyn UpdateRule,
        stepped: impl Iterator<Item = &'a NamedParam>,
    ) -> BTreeMap<String, u32> {
        let mut checksums = BTreeMap::<String, u32>::new();
        for param in stepped {
            let name = self.rule_of(self.overrides(param), own).name();
            if name != own.name() {
                let checksum = checksums.entry(name.to_owned()).or_default();
                *checksum = checksum.wrapping_add(crc32fast::hash(param.paths[0].as_bytes()));
            }
        }
        checksums
    }

    /// Gives the state of each parameter in `from` to the one at its position in `to`.
    pub fn move_states(&mut self, from: &[NamedParam], to: &[NamedParam]) {
        for (from, to) in from.iter().zip(to) {
            if let Some(state) = self.states.remove(&from.slot.id) {
                self.states.insert(to.slot.id, state);
            }
        }
    }

    pub fn restore(&mut self, summary: &Summary, staged: Staged) {
        (self.steps, self.learning_rate, self.schedule) =
            (summary.steps, summary.learning_rate, summary.schedule.clone());
        self.group_scale = summary.group_scale;
        self.states = staged.0;
        self.last_norm = None;
    }
}
