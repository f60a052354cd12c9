//! Names kernels and counts their work, for the profile.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::backend::Bindings;
use crate::backend::profile::KernelProfile;
use crate::ir::plan::{Action, Buffer, Call, Home, Kernel, Loop, Routine};
use crate::ir::{Attention, ConvPass, Op, count};

pub(super) fn call_of(
    kernel: &Kernel,
    buffers: &[Buffer],
    bindings: &Bindings,
    time: Duration,
) -> KernelProfile {
    let ops = kernel.loops().iter().flat_map(ops).collect::<Vec<_>>();
    let (mut name, mut flops) = match kernel {
        Kernel::Call { call, .. } => routine(call),
        Kernel::Loops { rows, loops } => (format!("loop {rows}x{}", loops[0].len / rows), 0.0),
    };
    for (at, (op, len)) in ops.iter().enumerate() {
        flops += *len as f64;
        if ops[..at].iter().all(|(earlier, _)| earlier != op) {
            name = format!("{name} {op}");
        }
    }
    let mut touched = BTreeMap::<usize, usize>::new();
    kernel.reads().for_each(|read| *touched.entry(read.buffer).or_default() += read.layout.len());
    let read = touched.into_iter().map(|(buffer, len)| (buffer, len.min(buffers[buffer].len)));
    let in_memory = |&(buffer, _): &(usize, usize)| !matches!(buffers[buffer].home, Home::Iota | Home::Tile);
    let stores = || kernel.loops().iter().flat_map(|pass| &pass.stores).map(|(_, to)| to);
    // A store may be to a part of its buffer.
    let written_len = |buffer: usize| {
        stores().find(|to| to.buffer == buffer).map_or(buffers[buffer].len, |to| to.layout.len())
    };
    let all = read.chain(kernel.written().map(|buffer| (buffer, written_len(buffer)))).filter(in_memory);
    let mut bytes = all.map(|(buffer, len)| (len * buffers[buffer].dtype.size()) as f64).sum();
    // These touch only a part of their cache, which is left out.
    match kernel.call() {
        Some(Call { routine: Routine::WritePages(_), inputs, .. }) => {
            bytes = 8.0 * inputs[1].layout.len() as f64
        }
        Some(Call { routine: Routine::PagedAttention(_), inputs, .. }) => {
            bytes = 8.0 * inputs[0].layout.len() as f64
        }
        _ => {}
    }
    let sites = Vec::from_iter(bindings.sites.get(kernel.origin().0 as usize).copied().flatten());
    KernelProfile { name, sites, library: None, calls: 1, time, flops, bytes }
}

/// Each op of a loop, and how often it runs.
fn ops(pass: &Loop) -> impl Iterator<Item = (String, usize)> {
    let maps = pass.steps.iter().filter_map(|step| match step.action {
        Action::Apply(op, _) => Some(op.name()),
        _ => None,
    });
    maps.chain(pass.accumulators.iter().map(|total| Op::Reduce(total.op, Default::default()).name()))
        .map(|op| (op, pass.len))
}

fn routine(call: &Call) -> (String, f64) {
    let shape = |input: usize| &call.inputs[input].layout.shape[..];
    let joined = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
    let sized = |name: &str, sizes: &[usize]| format!("{name} {}", joined(sizes));
    let attention = |name, queries: usize, products: f64, causal: bool| {
        let keys = shape(queries + 1)[shape(queries).len() - 2];
        let visible = if causal { 0.5 } else { 1.0 };
        (sized(name, shape(queries)), 2.0 * products * visible * count(shape(queries)) as f64 * keys as f64)
    };
    // Its work is counted as that of the plain sums, whatever the route.
    let convolution = |pass: ConvPass| {
        let [input, weight, output] = pass.roles([shape(0), shape(1), &call.outputs[0].layout.shape]);
        let flops = 2.0 * count(output) as f64 * count(&weight[1..]) as f64;
        (format!("{} by {}", sized(pass.name(), input), joined(weight)), flops)
    };
    let recurrent = |name: &str| {
        let sizes = [shape(1), &shape(0)[1..]].concat();
        (sized(name, &sizes), 2.0 * count(shape(0)) as f64 * count(shape(1)) as f64)
    };
    let product = |name: &str, epilogue: &str| {
        let sizes = [shape(0), &[call.outputs[0].layout.innermost().0]].concat();
        (sized(name, &sizes) + epilogue, 2.0 * count(&sizes) as f64)
    };
    let plain = |name: &str| (sized(name, &call.outputs[0].layout.shape), 0.0);
    match call.routine {
        Routine::Matmul(_) => product("matmul", ""),
        Routine::GeluMatmul => product("matmul", " gelu"),
        Routine::GeluMatmulGrad => product("matmul", " gelu_grad"),
        Routine::RoutedLinear { .. } => product("routed_matmul", ""),
        Routine::RoutedWeightGrad => product("routed_matmul_weight_grad", ""),
        Routine::Attention(kind) => attention("attention", 0, 2.0, kind.causal),
        Routine::AttentionGrad(kind) => attention("attention_grad", Attention::GRAD_INPUTS, 5.0, kind.causal),
        // Its work depends on lengths that only the run knows.
        Routine::PagedAttention(_) => (sized("paged_attention", shape(0)), 0.0),
        Routine::WritePages(_) => (sized("write_pages", shape(1)), 0.0),
        Routine::Convolution(pass, _) => convolution(pass),
        Routine::Pool(pool, _) => (sized(pool.name(), shape(0)), 0.0),
        Routine::PoolGrad(pool, _) => plain(&format!("{}_grad", pool.name())),
        Routine::Recurrent(cell) => recurrent(cell.name()),
        Routine::RecurrentGrad(cell) => recurrent(&format!("{}_grad", cell.name())),
        Routine::PadImages { .. } => (sized("pad_images", shape(0)), 0.0),
        Routine::Decode(_) => plain("decode"),
        Routine::GatherRows { .. } => plain("gather_rows"),
        Routine::ScatterRows { .. } => plain("scatter_rows"),
        Routine::Gather { .. } => plain("gather"),
        Routine::Scatter { .. } => plain("scatter"),
        Routine::Overwrite { .. } => plain("overwrite"),
        Routine::Recurrence => plain("recurrence"),
        Routine::CumSum { .. } => plain("cumsum"),
        Routine::ArgSort { .. } => plain("argsort"),
        Routine::Numerical(op) => (sized(op.name(), shape(op.inputs_read() - 1)), 0.0),
        Routine::Host { .. } => plain("host"),
        Routine::RequireFinite => plain("require_finite"),
        Routine::Check { .. } => plain("check"),
        Routine::ForLoop { .. } => unreachable!("a profile has the kernels of its body instead"),
    }
}
