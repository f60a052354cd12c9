//! Tells a profile what the launches of a run have taken, or in a dry run would take.

use std::time::Duration;

use super::cost::{Card, Cost, Kind, LIBRARY_TILE, RUN_LATENCY, STREAMED_TILE, Unit};
use super::generate::{FEW_ROWS, Formula, Launch, Work};
use crate::backend::profile::{self, KernelProfile};
use crate::backend::{Bindings, describe};
use crate::ir::plan::{Access, Call, Plan, Routine};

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
            // Its body has noted its own kernels.
            if kernel.call().is_some_and(|call| matches!(call.routine, Routine::ForLoop { .. })) {
                continue;
            }
            profile::note_kernel(&KernelProfile {
                library,
                ..describe::call_of(kernel, &plan.buffers, bindings, time)
            });
        }
    }
}

/// A library's fast convolutions take channels in multiples of this.
const CHANNEL_MULTIPLE: usize = 8;

/// That of a launch of our own, whose largest job is for `call`.
fn own_kind(card: &Card, call: Option<&Call>, cost: Cost) -> Kind {
    let Some(call) = call.filter(|_| cost.operations > 0.0) else { return Kind::Loop };
    let is_on_tensor_cores = cost.unit != Unit::F32;
    match call.routine {
        Routine::Matmul(encoding) => {
            let (rows, depth) = (rows(&call.inputs[0]), call.inputs[0].layout.innermost().0);
            // The loop after a library's matmul is for the same call.
            let multiplies = cost.operations >= 2.0 * call.outputs[0].layout.len() as f64 * depth as f64;
            match (multiplies, is_on_tensor_cores) {
                (false, _) => Kind::Loop,
                (true, false) if rows > FEW_ROWS => Kind::TiledMatmul { depth },
                (true, false) if encoding.is_some() => Kind::ScalarDecoding,
                (true, _) => Kind::WeightStream,
            }
        }
        Routine::PagedAttention(_) if call.inputs[0].layout.shape[1] == 1 => {
            if is_on_tensor_cores {
                Kind::PagedAttention
            } else {
                Kind::ScalarPagedAttention
            }
        }
        Routine::Attention(_) | Routine::AttentionGrad(_) | Routine::PagedAttention(_)
            if is_on_tensor_cores =>
        {
            if card.abilities.has_wgmma() {
                Kind::WarpgroupAttention
            } else {
                Kind::Attention
            }
        }
        Routine::Recurrent(_) | Routine::RecurrentGrad(_) => {
            Kind::ThroughTime { steps: call.inputs[1].layout.shape[0] }
        }
        _ => Kind::Loop,
    }
}

fn rows(matrix: &Access) -> usize {
    matrix.layout.shape[matrix.layout.rank() - 2]
}

/// By what factor the work grows if `len` is filled up to one `tile`.
fn padding(len: usize, tile: usize) -> f64 {
    len.max(tile) as f64 / len as f64
}

fn time_of(card: &Card, launch: &Launch, call: Option<&Call>) -> Duration {
    let [mut main, tail] = launch.costs;
    let kind = match &launch.work {
        Work::Library { formula, operands, .. } => match &**formula {
            Formula::Convolution(_, geometry) => {
                if operands[1].layout.innermost().0.is_multiple_of(CHANNEL_MULTIPLE) {
                    Kind::LibraryConvolution
                } else if geometry.groups == 1 {
                    Kind::LibraryNarrowConvolution
                } else {
                    Kind::LibraryGroupedConvolution
                }
            }
            Formula::Gemm { .. } => {
                for side in [rows(&operands[1]), operands[0].layout.innermost().0] {
                    main.operations *= padding(side, LIBRARY_TILE);
                }
                Kind::LibraryMatmul
            }
            Formula::GeluGemm { .. } | Formula::Contraction => Kind::LibraryMatmul,
        },
        Work::Kernel { .. } | Work::Host { .. } | Work::ForLoop(_) => own_kind(card, call, main),
    };
    if let Some(call) = call.filter(|_| kind == Kind::WeightStream && main.unit != Unit::F32) {
        main.operations *= padding(rows(&call.inputs[0]), STREAMED_TILE);
    }
    let begins_early = matches!(launch.work, Work::Kernel { grid, .. } if grid.begins_early);
    card.time(kind, [main, tail], begins_early)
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
    let time = time_of(card, launch, plan.kernels[largest].call());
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
pub(super) fn estimate_copy(card: &Card, bytes: usize) {
    note_transfer(card, "copy", bytes, Duration::ZERO);
}

/// The launch that sets a run's parameters also stands for what it takes to start a run and to wait for it. The later steps of a
/// `ForLoop` start no run.
pub(super) fn estimate_parameters(card: &Card, bytes: usize, starts_a_run: bool) {
    note_transfer(card, "parameters", bytes, if starts_a_run { RUN_LATENCY } else { Duration::ZERO });
}

fn note_transfer(card: &Card, name: &str, bytes: usize, extra: Duration) {
    let cost = Cost { bytes: 2.0 * bytes as f64, ..Default::default() };
    profile::note_launch(&KernelProfile {
        name: name.to_owned(),
        calls: 1,
        time: card.time(Kind::Loop, [cost, Cost::default()], false) + extra,
        bytes: cost.bytes,
        ..KernelProfile::default()
    });
}
