//! Neighbouring loops that touch none of each other's memory share one round of tasks.
//!
//! So the norm of all gradients is one pass for the threads, and an optimizer's update another, however many parameters
//! there are and however small. Dot products with one left operand share a round too: see `matmul::siblings`.

use std::ops::Range;

use super::Frame;
use super::chunk::chunks;
use super::loops::Tiled;
use super::matmul::{Matmul, are_siblings, run_siblings};
use super::prepared::Prepared;
use super::scratch::{Need, Parts};
use crate::backend::footprint::{Extent, Footprint};
use crate::error::Result;
use crate::ir::plan::{Kernel, Plan};

/// It bounds the time to check each loop against the others.
const MOST_LOOPS: usize = 256;
/// Fewer elements than this are not worth sharing among threads.
const FEWEST_ELEMENTS: usize = 1 << 14;

/// Kernels that run together. They are loops, sibling products, or one of any kind.
pub(super) struct Wave {
    pub kernels: Range<usize>,
    /// For each of them: its first task, and where its part of the workspace begins.
    members: Vec<(usize, usize)>,
    pub workspace_bytes: usize,
    pub scratch: Need,
}

/// How many of the first `kernels` can run in any order.
fn independent(kernels: &[Kernel], plan: &Plan) -> usize {
    let mut all = Footprint::default();
    let extent = |buffer: usize| Extent::of(&plan.buffers[buffer], &plan.results);
    let joins = |kernel: &&Kernel| {
        let own = Footprint {
            read: kernel.reads().filter_map(|read| extent(read.buffer)).collect(),
            written: kernel.written().filter_map(extent).collect(),
        };
        let meets = own.meets(&all);
        all.add(&own);
        kernel.call().is_none() && !meets
    };
    kernels.iter().take(MOST_LOOPS).take_while(joins).count()
}

fn product(kernel: &Prepared) -> Option<&Matmul<f32>> {
    if let Prepared::MatmulF32(product) = kernel { Some(product) } else { None }
}

/// How many kernels from `first` on are products that are each other's siblings.
fn siblings(first: usize, plan: &Plan, prepared: &[Prepared]) -> usize {
    /// Those of queries, keys and values, and an adapter for each.
    const MOST: usize = 6;
    let both = |at: usize| Some((product(&prepared[at])?, &plan.kernels[at]));
    let joins = |&at: &usize| {
        (first..=at).all(|earlier| both(earlier).is_some())
            && (first..at)
                .filter_map(|earlier| both(earlier).zip(both(at)))
                .all(|(a, b)| are_siblings(a, b, plan))
    };
    (first..prepared.len()).take(MOST).take_while(joins).count()
}

/// Those of a plan, in order.
pub(super) fn waves(plan: &Plan, prepared: &[Prepared]) -> Vec<Wave> {
    let mut waves = Vec::new();
    let mut first = 0;
    while first < prepared.len() {
        if let products @ 2.. = siblings(first, plan, prepared) {
            waves.push(Wave::new(first..first + products, plan, prepared));
            first += products;
            continue;
        }
        let all = first..first + independent(&plan.kernels[first..], plan).max(1);
        let elements: usize =
            plan.kernels[all.clone()].iter().flat_map(Kernel::loops).map(|pass| pass.len).sum();
        first = all.end;
        let size = if elements < FEWEST_ELEMENTS { 1 } else { all.len() };
        waves.extend(chunks(all, size).map(|kernels| Wave::new(kernels, plan, prepared)));
    }
    waves
}

impl Wave {
    fn new(kernels: Range<usize>, plan: &Plan, prepared: &[Prepared]) -> Self {
        let mut workspace = Parts::default();
        let mut scratch = Need::default();
        let add = |kernel: &Prepared| {
            let need = kernel.scratch(&plan.buffers);
            let first_task = scratch.tasks;
            scratch = Need { tasks: first_task + need.tasks, ..scratch.or(need) };
            (first_task, workspace.add(kernel.workspace_bytes()))
        };
        let members = prepared[kernels.clone()].iter().map(add).collect();
        Self { kernels, members, workspace_bytes: workspace.bytes, scratch }
    }

    /// `prepared` are all the kernels of the plan.
    ///
    /// # Safety
    /// See `Frame`.
    pub unsafe fn run(&self, prepared: &[Prepared], frame: &Frame) -> Result<()> {
        let kernels = &prepared[self.kernels.clone()];
        if let [only] = kernels {
            // SAFETY: the caller's.
            return unsafe { only.run(frame) };
        }
        if product(&kernels[0]).is_some() {
            let products =
                kernels.iter().filter_map(product).zip(self.members.iter().map(|&(_, offset)| offset));
            // SAFETY: the caller's, and they have been found to be siblings.
            unsafe { run_siblings(products, self.scratch, frame) };
            return Ok(());
        }
        let member = |at: usize| -> (&Tiled, Frame) {
            let Prepared::Loops(loops) = &kernels[at] else {
                unreachable!("no loop shares a wave with a product")
            };
            (loops, Frame { workspace: frame.workspace.wrapping_add(self.members[at].1), ..*frame })
        };
        frame.scratch.for_each(self.scratch, |task, scratch| {
            let at = self.members.partition_point(|&(first, _)| first <= task) - 1;
            let (loops, frame) = member(at);
            // SAFETY: no loop reads what another of the wave writes, and each has a workspace of its own.
            unsafe { loops.run_task(&frame, task - self.members[at].0, scratch) }
        });
        // SAFETY: all tasks have run.
        (0..kernels.len()).map(member).for_each(|(loops, frame)| unsafe { loops.finish(&frame) });
        Ok(())
    }
}
