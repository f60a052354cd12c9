//! Lets jobs share launches, each of which costs a few microseconds.
//!
//! Jobs that touch none of each other's memory form a wave, and run side by side in one grid. A wave waits until something
//! needs its results, so that later jobs can join it. One that is small needs no launch at all: the last block of the launch
//! before it to finish goes on to do it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::source;
use super::{Launch, Parameter, STATUS_SLOTS, Work};
use crate::backend::footprint::Footprint;
use crate::backend::gpu::cost::Cost;
use crate::backend::gpu::driver::Grid;

/// They bound the time to check a job against the others, and to compile a launch.
const MOST_WAVES: usize = 12;
const MOST_JOBS: usize = 512;
const MOST_BODIES: usize = 24;
/// What one block does in about the time of a launch: blocks one after another, bytes and operations.
const TAIL_BLOCKS: usize = 12;
const TAIL_BYTES: f64 = 72e3;
const TAIL_OPERATIONS: f64 = 4e5;
/// Each block counts itself at one address, which too many would queue for.
const MOST_COUNTED_BLOCKS: usize = 4096;

/// Work for some blocks.
pub(super) struct Job {
    /// That of a function of `parameters`, which does the blocks from `first_block` on, `block_step` apart.
    pub body: String,
    /// The text of each, after those that it uses.
    pub headers: Vec<&'static str>,
    pub grid: Grid,
    pub parameters: Vec<Parameter>,
    pub footprint: Footprint,
    pub cost: Cost,
    /// Whether it needs so many registers that no other job should share its launch.
    pub is_alone: bool,
    /// The blocks that a multiprocessor must have registers for. Left to itself, the compiler spills some to fit more.
    pub resident: usize,
    /// Whether it has work to do before the launch ahead has ended, which as a tail it could not.
    pub begins_early: bool,
    pub has_checks: bool,
    /// That of the plan.
    pub kernel: usize,
}

#[derive(Default)]
struct Wave {
    jobs: Vec<Job>,
    footprint: Footprint,
    bodies: usize,
}

impl Wave {
    fn has(&self, body: &str) -> bool {
        self.jobs.iter().any(|job| job.body == body)
    }

    fn has_room_for(&self, job: &Job) -> bool {
        self.jobs.len() < MOST_JOBS && (self.bodies < MOST_BODIES || self.has(&job.body))
    }
}

fn total<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> Cost {
    jobs.into_iter().fold(Cost { blocks: Some(0), ..Cost::default() }, |sum, job| Cost {
        bytes: sum.bytes + job.cost.bytes,
        operations: sum.operations + job.cost.operations,
        blocks: sum.blocks.map(|blocks| blocks + job.grid.blocks as usize),
        unit: job.cost.unit,
    })
}

pub(super) struct Launches {
    can_overlap: bool,
    /// Each depends on the one before.
    waiting: VecDeque<Wave>,
    /// The jobs of the latest launch, and its tail, which may still grow.
    open: [Vec<Job>; 2],
    done: Vec<Launch>,
    parameters: Vec<Parameter>,
    /// With their numbers.
    sources: FxHashMap<String, usize>,
}

impl Launches {
    pub fn new(can_overlap: bool) -> Self {
        Self {
            can_overlap,
            waiting: VecDeque::new(),
            open: Default::default(),
            done: Vec::new(),
            parameters: (0..STATUS_SLOTS).map(|_| Parameter::Number(0)).collect(),
            sources: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, job: Job) {
        let earlier = self.waves_before(&job.footprint);
        if job.is_alone {
            self.release(earlier);
            self.close();
            self.open[0].push(job);
            return self.close();
        }
        let fitting = (earlier..self.waiting.len()).find(|&at| self.waiting[at].has_room_for(&job));
        let at = fitting.unwrap_or_else(|| {
            self.waiting.push_back(Wave::default());
            self.waiting.len() - 1
        });
        let wave = &mut self.waiting[at];
        wave.bodies += usize::from(!wave.has(&job.body));
        wave.footprint.add(&job.footprint);
        wave.jobs.push(job);
        self.release(self.waiting.len().saturating_sub(MOST_WAVES));
    }

    /// That of a library.
    pub fn add_call(&mut self, work: Work, footprint: &Footprint, cost: Cost, kernel: usize) {
        self.release(self.waves_before(footprint));
        self.close();
        self.done.push(Launch {
            work,
            shares: vec![(kernel, cost.bytes)],
            costs: [cost, Cost::default()],
            has_checks: false,
        });
    }

    /// It comes after all checks so far, so that it sees no wrong value.
    pub fn add_host(&mut self, work: Work, kernel: usize) {
        self.release(self.waiting.len());
        self.add_call(work, &Footprint::default(), Cost::default(), kernel);
    }

    /// The sources, the launches and their parameters.
    pub fn finish(mut self) -> (Vec<String>, Vec<Launch>, Vec<Parameter>) {
        self.release(self.waiting.len());
        self.close();
        let mut sources = Vec::from_iter(self.sources);
        sources.sort_unstable_by_key(|&(_, number)| number);
        (sources.into_iter().map(|(source, _)| source).collect(), self.done, self.parameters)
    }

    /// How many must run before work that touches this.
    fn waves_before(&self, footprint: &Footprint) -> usize {
        self.waiting.iter().rposition(|wave| wave.footprint.meets(footprint)).map_or(0, |last| last + 1)
    }

    fn release(&mut self, waves: usize) {
        for Wave { jobs, .. } in Vec::from_iter(self.waiting.drain(..waves)) {
            let [main, tail] = &self.open;
            let longer = total(tail.iter().chain(&jobs));
            let is_tail = (Some(1)..=Some(MOST_COUNTED_BLOCKS)).contains(&total(main).blocks)
                && !(self.can_overlap && jobs.iter().any(|job| job.begins_early))
                && longer.blocks <= Some(TAIL_BLOCKS)
                && longer.bytes <= TAIL_BYTES
                && longer.operations <= TAIL_OPERATIONS;
            if !is_tail {
                self.close();
            }
            self.open[usize::from(is_tail)].extend(jobs);
        }
    }

    fn close(&mut self) {
        let [main, tail] = std::mem::take(&mut self.open);
        let Some(first) = main.first() else { return };
        let all = || main.iter().chain(&tail);
        let grid = Grid {
            blocks: main.iter().map(|job| job.grid.blocks).sum(),
            threads: first.grid.threads,
            shared_bytes: all().map(|job| job.grid.shared_bytes).fold(0, u32::max),
            // The first launch waits for the parameters, and for whatever has written the plan's inputs.
            begins_early: self.can_overlap
                && matches!(self.done.last(), Some(Launch { work: Work::Kernel { .. }, .. })),
        };
        let next_number = self.sources.len();
        let source = *self.sources.entry(source::of(&main, &tail)).or_insert(next_number);
        self.done.push(Launch {
            work: Work::Kernel { source, grid, first_parameter: self.parameters.len() },
            shares: all().map(|job| (job.kernel, job.cost.bytes)).collect(),
            costs: [total(&main), Cost { blocks: Some(1), ..total(&tail) }],
            has_checks: all().any(|job| job.has_checks),
        });
        // In the order that `source::of` expects. The number counts the blocks that have finished.
        let counter = (!tail.is_empty()).then_some(Parameter::Number(0));
        self.parameters.extend(main.into_iter().chain(tail).flat_map(|job| job.parameters).chain(counter));
    }
}
