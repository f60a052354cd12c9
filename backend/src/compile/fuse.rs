//! Gathers roots into loops, so that a chain of ops, and siblings that read the same data, take one pass.

use rustc_hash::{FxHashMap, FxHashSet};

use super::roots::{self, Role};
use super::value::{Kind, Lowered, Part};
use crate::ir::plan::{Access, Accumulator, Action, Along, Call, Kernel, Loop, Step};
use crate::ir::{Binary, DType, Elementwise, Target};

/// Room for so many spares most loops from growing.
const USUAL_STEPS: usize = 14;

pub(super) fn fuse(lowered: &Lowered, roles: &[Role], target: Target) -> Vec<Kernel> {
    let count = lowered.values.len();
    let mut fuser = Fuser {
        lowered,
        roles,
        target,
        groups: Vec::new(),
        group_of: vec![None; count],
        last_reader: vec![None; count],
        stored: vec![false; count],
        clock: 0,
    };
    lowered.outputs.iter().for_each(|output| fuser.stored[lowered.unfenced(output).buffer] = true);
    for (at, phase) in roots::phases(lowered).into_iter().enumerate() {
        match lowered.values[at].kind {
            Kind::OutputOf(call) => fuser.group_of[at] = fuser.group_of[call],
            _ if roles[at] != Role::Root => {}
            Kind::Map(..) | Kind::Reduce { .. } | Kind::Assembled(_) | Kind::Call(_) => {
                fuser.place(at, phase)
            }
            _ => {}
        }
    }
    fuser.groups.sort_by_key(|group| group.time);
    fuser.groups.iter().flat_map(|group| fuser.kernels(group)).collect()
}

/// The elements that a loop runs over, and how its reductions cut them.
#[derive(Clone, Copy)]
struct Space {
    len: usize,
    cols: Option<usize>,
    segment: Option<usize>,
}

impl Space {
    fn shared_with(self, other: Self) -> Option<Self> {
        let agree = |a: Option<usize>, b: Option<usize>| a.is_none() || b.is_none() || a == b;
        (self.len == other.len && agree(self.cols, other.cols) && agree(self.segment, other.segment)).then(
            || Self {
                len: self.len,
                cols: self.cols.or(other.cols),
                segment: self.segment.or(other.segment),
            },
        )
    }
}

struct Group {
    roots: Vec<usize>,
    /// `None` where nothing can join it.
    space: Option<Space>,
    /// When it runs. It may move later until something depends on it.
    time: usize,
    has_dependents: bool,
    phase: usize,
    inlined: FxHashSet<usize>,
    loads: FxHashSet<usize>,
    accumulators: usize,
}

/// What a root is computed from.
#[derive(Default)]
struct Needs {
    inlined: FxHashSet<usize>,
    /// `(value, whether it is read aligned)`
    leaves: smallvec::SmallVec<[(usize, bool); 8]>,
    /// The fences that it reads aligned. Their readers may share a loop with each other, though not with what lies behind.
    fences: smallvec::SmallVec<[usize; 2]>,
}

struct Fuser<'a> {
    lowered: &'a Lowered,
    roles: &'a [Role],
    target: Target,
    groups: Vec<Group>,
    group_of: Vec<Option<usize>>,
    /// The group that last read each value aligned.
    last_reader: Vec<Option<usize>>,
    /// Whether anything outside a value's own group reads it.
    stored: Vec<bool>,
    clock: usize,
}

impl Fuser<'_> {
    fn place(&mut self, root: usize, phase: usize) {
        let value = &self.lowered.values[root];
        let space = match value.kind {
            Kind::Map(..) => Some(Space { len: value.len, cols: None, segment: None }),
            Kind::Reduce { along, cols, ref source, .. } => {
                let segment = if let Along::Column { segment } = along { Some(segment) } else { None };
                Some(Space { len: source.layout.len(), cols: Some(cols), segment })
            }
            _ => None,
        };
        let needs = self.needs(root);
        self.clock += 1;
        let host =
            space.filter(|_| self.target.optimize).and_then(|space| self.host(root, space, phase, &needs));
        let at = host.unwrap_or_else(|| {
            let (inlined, loads) = Default::default();
            let time = self.clock;
            self.groups.push(Group {
                roots: vec![],
                space,
                time,
                has_dependents: false,
                phase,
                inlined,
                loads,
                accumulators: 0,
            });
            self.groups.len() - 1
        });
        if !self.is_ready(at, &needs) {
            self.groups[at].time = self.clock;
        }
        for &fence in needs.fences.iter().filter(|_| space.is_some()) {
            self.last_reader[fence] = Some(at);
        }
        for &(leaf, aligned) in &needs.leaves {
            if aligned && space.is_some() {
                self.last_reader[leaf] = Some(at);
            }
            if self.group_of[leaf] != Some(at) {
                self.stored[leaf] = true;
                self.groups[at].loads.insert(leaf);
                if let Some(producer) = self.group_of[leaf] {
                    self.groups[producer].has_dependents = true;
                }
            }
        }
        let group = &mut self.groups[at];
        group.space = group.space.zip(space).and_then(|(old, new)| old.shared_with(new));
        group.roots.push(root);
        group.inlined.extend(needs.inlined);
        group.accumulators += usize::from(matches!(value.kind, Kind::Reduce { .. }));
        self.group_of[root] = Some(at);
    }

    fn needs(&self, root: usize) -> Needs {
        let mut needs = Needs::default();
        let mut pending = self.lowered.values[root].sources();
        while let Some(source) = pending.pop() {
            let value = &self.lowered.values[source.buffer];
            match value.kind {
                _ if value.is_generated() => {}
                Kind::Fence(behind) => {
                    needs.leaves.push((behind, false));
                    if self.target.costs.is_memory_bound && self.lowered.is_aligned(source) {
                        needs.fences.push(source.buffer);
                    }
                }
                _ if self.roles[source.buffer] != Role::Inlined => {
                    needs.leaves.push((source.buffer, self.lowered.is_aligned(source)));
                }
                _ if needs.inlined.insert(source.buffer) => pending.extend(value.sources()),
                _ => {}
            }
        }
        needs
    }

    /// Whether all that `needs` takes from other groups is there by the time group `at` runs.
    fn is_ready(&self, at: usize, needs: &Needs) -> bool {
        let mut producers = needs.leaves.iter().filter_map(|&(leaf, _)| self.group_of[leaf]);
        producers.all(|producer| self.groups[producer].time <= self.groups[at].time)
    }

    /// The latest group that a root can join: one that makes or reads the same elements as it does.
    fn host(&self, root: usize, space: Space, phase: usize, needs: &Needs) -> Option<usize> {
        let aligned = needs.leaves.iter().filter(|(_, aligned)| *aligned);
        let candidates = aligned
            .flat_map(|&(leaf, _)| [self.group_of[leaf], self.last_reader[leaf]])
            .chain(needs.fences.iter().map(|&fence| self.last_reader[fence]))
            .flatten();
        let reads_row_totals = self.target.costs.is_memory_bound
            && needs.leaves.iter().any(|&(leaf, aligned)| {
                aligned && matches!(self.lowered.values[leaf].kind, Kind::Reduce { along: Along::Row, .. })
            });
        let admits = |&at: &usize| {
            let group = &self.groups[at];
            let in_register = |&(leaf, aligned): &(usize, bool)| {
                self.group_of[leaf] != Some(at)
                    || (aligned && matches!(self.lowered.values[leaf].kind, Kind::Map(..)))
            };
            let new_loads = needs.leaves.iter().filter(|(leaf, _)| !group.loads.contains(leaf)).count();
            // A single row is totalled by one block of a GPU, so what can be a product's epilogue is better off as that.
            let leaves_an_epilogue = self.target.shares_launches
                && space.cols == Some(space.len)
                && group.accumulators == 0
                && group.loads.iter().any(|&load| {
                    self.lowered.values[load].is_heavy() && self.lowered.values[load].len == space.len
                });
            // The group would otherwise store a value in f32 for this root alone, as in the gradient of a gated layer.
            let saves_memory = self.target.shares_launches
                && self.lowered.values[root].dtype == DType::BF16
                && !group.has_dependents
                && needs.leaves.iter().any(|&(leaf, _)| {
                    self.group_of[leaf] == Some(at) && self.lowered.values[leaf].dtype == DType::F32
                });
            // A map of the rows' totals can run among the loops of each row, unless it is tied to a total of all rows.
            let ties_rows = reads_row_totals && (group.accumulators > 0) != space.cols.is_some();
            !leaves_an_epilogue
                && !ties_rows
                && group.space.is_some_and(|theirs| theirs.shared_with(space).is_some())
                // Computing a full-size value before a heavy kernel would hold it in memory through that kernel.
                && (group.phase == phase || space.cols.is_some() || saves_memory)
                && needs.leaves.iter().all(in_register)
                && (!group.has_dependents || self.is_ready(at, needs))
                && group.inlined.len() + group.roots.len() + needs.inlined.len() < self.target.costs.max_steps
                && group.loads.len() + group.roots.len() + new_loads < self.target.costs.max_arrays
                && (space.cols.is_none() || group.accumulators < self.target.costs.max_accumulators)
        };
        candidates.filter(admits).max_by_key(|&at| self.groups[at].time)
    }

    fn kernels(&self, group: &Group) -> Vec<Kernel> {
        let origin = self.lowered.values[group.roots[0]].origin;
        let alone = |pass| Kernel::Loops { rows: 1, loops: vec![Loop { origin, ..pass }] };
        match &self.lowered.values[group.roots[0]].kind {
            Kind::Call(call) => {
                let inputs = call.inputs.iter().map(|input| self.lowered.unfenced(input)).collect();
                vec![Kernel::Call { call: Call { inputs, ..call.clone() }, epilogue: None }]
            }
            Kind::Assembled(parts) => parts.iter().map(|part| alone(self.writer().part(part))).collect(),
            _ => vec![alone(self.writer().group(group, &self.stored))],
        }
    }

    fn writer(&self) -> LoopWriter<'_> {
        LoopWriter {
            lowered: self.lowered,
            roles: self.roles,
            pass: Loop { steps: Vec::with_capacity(USUAL_STEPS), ..Loop::default() },
            registers: FxHashMap::with_capacity_and_hasher(USUAL_STEPS, Default::default()),
        }
    }
}

/// Writes the register program of one loop.
struct LoopWriter<'a> {
    lowered: &'a Lowered,
    roles: &'a [Role],
    pass: Loop,
    /// The registers of the values computed so far.
    registers: FxHashMap<usize, usize>,
}

impl LoopWriter<'_> {
    fn group(mut self, group: &Group, stored: &[bool]) -> Loop {
        let space = group.space.expect("a group of maps and reductions has a space");
        (self.pass.len, self.pass.cols) = (space.len, space.cols);
        for &root in &group.roots {
            if let Kind::Reduce { op, along, ref source, .. } = self.lowered.values[root].kind {
                let register = self.read(source);
                self.pass.accumulators.push(Accumulator { op, along, register, buffer: root });
            } else {
                let register = self.compute(root);
                if stored[root] {
                    self.pass.stores.push((register, Access::dense(root, &[space.len])));
                }
            }
        }
        self.pass
    }

    fn part(mut self, part: &Part) -> Loop {
        self.pass.len = part.source.layout.len();
        let mut register = self.read(&part.source);
        if part.add {
            let there = self.load(&part.destination);
            let sum = Action::Apply(Elementwise::Binary(Binary::Add), smallvec::smallvec![there, register]);
            register = self.step(sum, self.pass.steps[there].dtype);
        }
        self.pass.stores.push((register, part.destination.clone()));
        self.pass
    }

    fn compute(&mut self, at: usize) -> usize {
        let value = &self.lowered.values[at];
        let Kind::Map(op, sources) = &value.kind else { unreachable!("only maps are computed in registers") };
        let inputs: smallvec::SmallVec<_> = sources.iter().map(|source| self.read(source)).collect();
        let register = match *op {
            Some(op) => self.step(Action::Apply(op, inputs), value.dtype),
            None => inputs[0],
        };
        self.registers.insert(at, register);
        register
    }

    fn read(&mut self, source: &Access) -> usize {
        let value = &self.lowered.values[source.buffer];
        match (self.registers.get(&source.buffer), &value.kind) {
            (Some(&register), _) => register,
            (_, &Kind::Const(bits)) => self.step(Action::Const(bits), value.dtype),
            (_, &Kind::Scalar(slot)) => {
                let scalar = position_or_push(&mut self.pass.scalars, slot);
                self.step(Action::Scalar(scalar), value.dtype)
            }
            _ if self.roles[source.buffer] == Role::Inlined => self.compute(source.buffer),
            _ => self.load(source),
        }
    }

    fn load(&mut self, source: &Access) -> usize {
        let mut source = self.lowered.unfenced(source);
        source.layout = source.layout.coalesced();
        let dtype = self.lowered.values[source.buffer].dtype;
        let load = position_or_push(&mut self.pass.loads, source);
        self.step(Action::Load(load), dtype)
    }

    fn step(&mut self, action: Action, dtype: DType) -> usize {
        position_or_push(&mut self.pass.steps, Step { action, dtype })
    }
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
