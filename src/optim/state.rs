//! What an optimizer remembers, and how a checkpoint holds it.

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
    pub fn initial(rule: &dyn UpdateRule, sizes: &[usize]) -> Self {
        Self {
            steps: 0,
            tensors: rule.initial_state(sizes).into_iter().map(|(_, tensor)| tensor.raw.node).collect(),
        }
    }
}

/// Of the whole optimizer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    rule: String,
    pub steps: u64,
    learning_rate: f64,
    schedule: Schedule,
}

const STEPS: &str = "step";

fn name(param: &NamedParam, part: &str) -> String {
    format!("{RESERVED}optimizer.{}.{part}", param.paths[0])
}

/// For each slot that has state: the tensors of its count and its state.
pub(crate) struct Found<'a>(Vec<(u64, Vec<&'a Entry>)>);

/// State that has been read, and only waits to be put in place.
pub(crate) struct Staged(FxHashMap<u64, State>);

impl Summary {
    pub fn find<'a>(
        &self,
        rule: &dyn UpdateRule,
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
        let find = |param: &NamedParam| {
            let initial = rule.initial_state(&param.slot.shape());
            let parts = [(STEPS, &[][..])]
                .into_iter()
                .chain(initial.iter().map(|(part, tensor)| (*part, tensor.node().shape())));
            (
                param.slot.id,
                parts.filter_map(|(part, shape)| matching.need(&name(param, part), shape)).collect(),
            )
        };
        Ok(Found(stepped.map(find).collect()))
    }
}

impl Found<'_> {
    pub fn read(self) -> Result<Staged> {
        let read = |(slot, entries): (u64, Vec<&Entry>)| {
            let steps = entries[0].read(DType::U64, false)?.array()?.get(0);
            let tensors =
                entries[1..].iter().map(|entry| entry.read(DType::F32, false)).collect::<Result<_>>()?;
            Ok((slot, State { steps, tensors }))
        };
        self.0.into_iter().map(read).collect::<Result<_>>().map(Staged)
    }
}

impl Core {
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
            for ((part, _), tensor) in rule.initial_state(&param.slot.shape()).iter().zip(&state.tensors) {
                tensors.push(name(param, part), tensor.clone());
            }
        }
        let (steps, learning_rate, schedule) = (self.steps, self.learning_rate, self.schedule.clone());
        Ok(Summary { rule: rule.name().to_owned(), steps, learning_rate, schedule })
    }

    pub fn restore(&mut self, summary: &Summary, staged: Staged) {
        (self.steps, self.learning_rate, self.schedule) =
            (summary.steps, summary.learning_rate, summary.schedule.clone());
        self.states = staged.0;
    }
}
