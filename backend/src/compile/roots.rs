//! Decides which elementwise values are computed once, as roots, and which again in each loop that uses them.
//!
//! A root costs memory if another loop needs it. So a value that the backward pass needs long after the
//! forward pass is recomputed whenever that reads no more arrays than keeping it would. Where loops are bound by memory, so is
//! one that is needed before and after a sum of columns, such as the gradient that enters a batch norm, if that reads no more bytes.

use smallvec::SmallVec;

use super::value::{Kind, Lowered};
use crate::ir::plan::Along;
use crate::ir::{Costs, DType, Elementwise, Target};

/// Above this cost a value becomes a root, which also bounds the size of a loop and the depth of its expression.
const MAX_INLINED_COST: usize = 200;
const MAX_INLINED_LOADS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Dead,
    Inlined,
    Root,
}

#[derive(Clone, Default)]
struct Uses {
    count: usize,
    last_user: Option<usize>,
    /// Whether something reads it that cannot compute it on the spot.
    needs_memory: bool,
    /// How many heavy kernels precede its last use, direct or through recomputed values.
    reach: usize,
    /// Likewise the latest stage in which it is used.
    last_stage: usize,
}

/// What computing a value on the spot takes.
#[derive(Clone, Default)]
struct Recipe {
    cost: usize,
    /// `(buffer, whether it is read in full)`
    loads: SmallVec<[(usize, bool); 4]>,
}

/// For each value, its phase: the number of heavy kernels up to it.
pub(super) fn phases(lowered: &Lowered) -> Vec<usize> {
    let running = |phase: &mut usize, heavy: bool| {
        *phase += usize::from(heavy);
        Some(*phase)
    };
    lowered.values.iter().map(|value| value.is_heavy()).scan(0, running).collect()
}

/// For each value, its stage: the most sums of columns that must be complete, one after another, before it is computed.
fn stages(lowered: &Lowered) -> Vec<usize> {
    let mut stages: Vec<usize> = Vec::with_capacity(lowered.values.len());
    for value in &lowered.values {
        let after = |source: usize| {
            let is_of_columns =
                matches!(lowered.values[source].kind, Kind::Reduce { along: Along::Column { .. }, .. });
            stages[source] + usize::from(is_of_columns)
        };
        let stage = match value.kind {
            Kind::OutputOf(behind) | Kind::Fence(behind) => after(behind),
            _ => value.sources().iter().map(|source| after(source.buffer)).max().unwrap_or(0),
        };
        stages.push(stage);
    }
    stages
}

pub(super) fn choose(lowered: &Lowered, target: Target) -> Vec<Role> {
    let phases = phases(lowered);
    let stages = if target.costs.is_memory_bound { stages(lowered) } else { vec![0; phases.len()] };
    let uses = uses(lowered, &phases, &stages);
    let mut roles = Vec::with_capacity(uses.len());
    let mut recipes = vec![Recipe::default(); uses.len()];
    for (at, value) in lowered.values.iter().enumerate() {
        let role = match &value.kind {
            _ if uses[at].count == 0 => Role::Dead,
            Kind::Map(op, sources) if target.optimize && !uses[at].needs_memory => {
                let mut recipe = Recipe { cost: op.map_or(1, |op| op.cost()), loads: SmallVec::new() };
                for source in sources.iter().filter(|source| !lowered.values[source.buffer].is_generated()) {
                    if roles[source.buffer] == Role::Inlined {
                        recipe.cost += recipes[source.buffer].cost;
                        recipe.loads.extend_from_slice(&recipes[source.buffer].loads);
                    } else {
                        recipe.loads.push((source.buffer, !source.layout.is_broadcast()));
                    }
                }
                recipe.loads.sort_unstable();
                recipe.loads.dedup();
                let outlasts_stage = uses[at].last_stage > stages[at];
                let used_much_later = uses[at].reach > phases[at] || outlasts_stage;
                let arrays = || recipe.loads.iter().filter(|(_, in_full)| *in_full);
                let bytes: usize = arrays().map(|&(buffer, _)| lowered.values[buffer].dtype.size()).sum();
                let reads_no_more = arrays().count() <= 1 || (outlasts_stage && bytes <= value.dtype.size());
                // To compute it again, a loop would read more than it holds.
                let narrows = *op == Some(Elementwise::Cast)
                    && value.dtype == DType::BF16
                    && (uses[at].count > 1 || used_much_later)
                    && recipe.loads.iter().any(|&(_, in_full)| in_full);
                let inline = !narrows
                    && (uses[at].count == 1 || reads_no_more)
                    && recipe.is_worth_inlining(uses[at].count, used_much_later, target.costs);
                recipes[at] = recipe;
                if inline { Role::Inlined } else { Role::Root }
            }
            _ => Role::Root,
        };
        roles.push(role);
    }
    roles
}

impl Recipe {
    fn is_worth_inlining(&self, uses: usize, used_much_later: bool, costs: Costs) -> bool {
        if uses == 1 {
            return self.cost <= MAX_INLINED_COST && self.loads.len() <= MAX_INLINED_LOADS;
        }
        let budget = if used_much_later { costs.memory_trip } else { costs.cache_trip };
        self.cost <= budget && self.loads.len() <= MAX_INLINED_LOADS
    }
}

fn uses(lowered: &Lowered, phases: &[usize], stages: &[usize]) -> Vec<Uses> {
    let mut uses = vec![Uses::default(); lowered.values.len()];
    let keep = |uses: &mut Uses| (uses.count, uses.needs_memory) = (uses.count + 1, true);
    lowered.outputs.iter().for_each(|output| keep(&mut uses[output.buffer]));
    for (at, value) in lowered.values.iter().enumerate().rev() {
        if uses[at].count == 0 {
            continue;
        }
        if let Kind::OutputOf(behind) | Kind::Fence(behind) = value.kind {
            keep(&mut uses[behind]);
        }
        let may_move = matches!(value.kind, Kind::Map(..)) && !uses[at].needs_memory;
        let reach = if may_move { uses[at].reach } else { phases[at] };
        let last_stage = if may_move { uses[at].last_stage } else { stages[at] };
        for source in value.sources() {
            let used = &mut uses[source.buffer];
            used.count += usize::from(used.last_user.replace(at) != Some(at));
            used.reach = used.reach.max(reach);
            used.last_stage = used.last_stage.max(last_stage);
            used.needs_memory |= matches!(value.kind, Kind::Call(_)) || !lowered.is_aligned(source);
        }
    }
    uses
}
