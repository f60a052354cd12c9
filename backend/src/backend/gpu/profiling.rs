//! Tells a profile what the launches of a run have taken, or in a dry run would take.

use std::time::Duration;

use super::cost::{Card, Cost, LAUNCH};
use super::generate::Launch;
use crate::backend::profile::{self, KernelProfile};
use crate::backend::{Bindings, describe};
use crate::ir::plan::Plan;

/// For each kernel of a plan, in one run.
pub(super) struct Times(Vec<(Duration, Option<&'static str>)>);

impl Times {
    pub fn new(plan: &Plan) -> Self {
        Self(vec![Default::default(); plan.kernels.len()])
    }

    /// The kernels of a launch share its time by the bytes that they move.
    pub fn add(&mut self, launch: &Launch, library: Option<&'static str>, time: Duration) {
        let all: f64 = launch.shares.iter().map(|(_, bytes)| bytes + 1.0).sum();
        for &(kernel, bytes) in &launch.shares {
            let own = &mut self.0[kernel];
            *own = (own.0 + time.mul_f64((bytes + 1.0) / all), own.1.or(library));
        }
    }

    pub fn note(self, plan: &Plan, bindings: &Bindings) {
        for (kernel, (time, library)) in plan.kernels.iter().zip(self.0) {
            profile::note_kernel(&KernelProfile {
                library,
                ..describe::call_of(kernel, &plan.buffers, bindings, time)
            });
        }
    }
}

/// It has the name of its largest job.
pub(super) fn estimate(
    card: &Card,
    launch: &Launch,
    library: Option<&'static str>,
    plan: &Plan,
    bindings: &Bindings,
) {
    let [main, tail] = launch.costs;
    let largest = launch.shares.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |&(kernel, _)| kernel);
    let time = LAUNCH + card.time(main) + card.time(tail);
    let mut all = describe::call_of(&plan.kernels[largest], &plan.buffers, bindings, time);
    all.name.extend((launch.shares.len() > 1).then(|| format!(", among {} jobs", launch.shares.len())));
    profile::note_launch(&KernelProfile {
        library,
        flops: main.operations + tail.operations,
        bytes: main.bytes + tail.bytes,
        ..all
    });
}

/// A copy counts as a launch too.
pub(super) fn estimate_copy(card: &Card, name: &str, bytes: usize) {
    let cost = Cost { bytes: 2.0 * bytes as f64, ..Default::default() };
    let time = LAUNCH + card.time(cost);
    profile::note_launch(&KernelProfile {
        name: name.to_owned(),
        calls: 1,
        time,
        bytes: cost.bytes,
        ..KernelProfile::default()
    });
}
