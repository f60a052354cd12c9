//! Merges neighbouring kernels that can take turns on a tile while it is in cache.
//!
//! This is what makes a softmax, a norm, a loss or any of their gradients a single kernel: each is a few
//! loops over the same rows. It also hands a product or a convolution the loop that follows it, as its epilogue.

use crate::ir::Costs;
use crate::ir::plan::{Access, Along, Buffer, Call, Kernel, Loop};

const MAX_LOOPS: usize = 12;
/// Loops that take turns on a single row are one task, so longer ones are better left apart.
const MAX_ONLY_ROW: usize = 1 << 14;
/// The longest row whose columns a GPU can total while loops take turns on it.
const MAX_TOTALLED_ROW: usize = 1 << 13;
/// The most kernels that a loop passes to join an earlier one.
const MAX_PASSED: usize = 8;

pub(super) fn merge(kernels: Vec<Kernel>, buffers: &[Buffer], costs: Costs) -> Vec<Kernel> {
    let mut merged: Vec<Kernel> = Vec::with_capacity(kernels.len());
    for kernel in kernels {
        let Kernel::Loops { mut loops, .. } = kernel else {
            merged.push(kernel);
            continue;
        };
        let next = loops.remove(0);
        // Such as the scale of a batch norm, which would come between a product and its epilogue.
        if let Some(Kernel::Call { call, epilogue: None }) = merged.last()
            && call.epilogue_cols().is_some()
            && is_small_and_apart(call, &next, buffers)
        {
            merged.insert(merged.len() - 1, alone(next));
            continue;
        }
        match merged.last_mut() {
            Some(Kernel::Call { call, epilogue: epilogue @ None }) if is_epilogue(call, &next, buffers) => {
                *epilogue = Some(next);
            }
            Some(Kernel::Loops { rows, loops }) if continues(loops, *rows, &next, buffers, costs) => {
                loops.push(next)
            }
            _ if costs.is_memory_bound => join_earlier(&mut merged, next, buffers, costs),
            _ => merged.push(alone(next)),
        }
    }
    merged
}

/// Adds `next` to recent loops whose rows it needs, if the kernels since can run before or after those. So the gradient of a
/// cross-entropy passes the check of the labels and the mean of the losses. Otherwise it becomes a kernel of its own.
fn join_earlier(merged: &mut Vec<Kernel>, next: Loop, buffers: &[Buffer], costs: Costs) {
    let is_light = |kernel: &&Kernel| kernel.call().is_none_or(|call| !call.routine.is_heavy());
    let recent = merged.iter().rev().take(MAX_PASSED + 1).take_while(is_light).count();
    let next = alone(next);
    let host = (merged.len() - recent..merged.len()).rev().find(|&at| {
        matches!(&merged[at], Kernel::Loops { rows, loops }
            if *rows > 1 && must_follow(&next, &merged[at]) && continues(loops, *rows, &next.loops()[0], buffers, costs))
    });
    let Some(host) = host else { return merged.push(next) };
    let mut later = vec![host];
    for at in host + 1..merged.len() {
        if later.iter().any(|&earlier| must_follow(&merged[at], &merged[earlier])) {
            later.push(at);
        }
    }
    if later[1..].iter().any(|&at| must_follow(&next, &merged[at])) {
        return merged.push(next);
    }
    if let Kernel::Loops { loops, .. } = &mut merged[host] {
        loops.extend_from_slice(next.loops());
    }
    for (moved, at) in later.into_iter().enumerate() {
        let kernel = merged.remove(at - moved);
        merged.push(kernel);
    }
}

/// Calls keep their order, since that decides which of two failures is reported.
fn must_follow(later: &Kernel, earlier: &Kernel) -> bool {
    let touches = |kernel: &Kernel, buffer: usize| {
        kernel.reads().map(|read| read.buffer).chain(kernel.written()).any(|own| own == buffer)
    };
    earlier.written().any(|buffer| touches(later, buffer))
        || later.written().any(|buffer| touches(earlier, buffer))
        || (later.call().is_some() && earlier.call().is_some())
}

fn alone(pass: Loop) -> Kernel {
    Kernel::Loops { rows: pass.len / pass.cols.unwrap_or(pass.len), loops: vec![pass] }
}

/// Whether `next` can run before the product, and adds little to the memory that is in use during it.
fn is_small_and_apart(call: &Call, next: &Loop, buffers: &[Buffer]) -> bool {
    let product = &call.outputs[0];
    next.accumulators.is_empty()
        && next.written().all(|buffer| buffers[buffer].len <= product.layout.len() / 16)
        && next.loads.iter().all(|load| load.buffer != product.buffer)
}

/// Whether `pass` can run on any range of its `rows` rows.
fn splits_into(pass: &Loop, rows: usize, buffers: &[Buffer]) -> bool {
    pass.len.is_multiple_of(rows)
        && pass.cols.is_none_or(|cols| cols == pass.len / rows)
        && pass.segment().is_none_or(|segment| segment == rows)
        && pass.stores.iter().all(|(_, to)| to.is_whole(buffers[to.buffer].len))
        // A loop that adds to its own destination follows others that write it.
        && pass.loads.iter().all(|load| pass.written().all(|written| written != load.buffer))
}

fn is_epilogue(call: &Call, next: &Loop, buffers: &[Buffer]) -> bool {
    let product = &call.outputs[0];
    let len = product.layout.len();
    let Some(cols) = call.epilogue_cols() else { return false };
    let mut reads = next.loads.iter().filter(|load| load.buffer == product.buffer).peekable();
    next.len == len
        && !next.reduces_rows()
        && splits_into(next, len / cols, buffers)
        && reads.peek().is_some()
        && reads.all(|load| load.is_whole(len))
}

fn continues(loops: &[Loop], rows: usize, next: &Loop, buffers: &[Buffer], costs: Costs) -> bool {
    let max_row = if rows == 1 { MAX_ONLY_ROW } else { costs.max_row };
    let fits = |pass: &Loop| splits_into(pass, rows, buffers) && pass.len / rows <= max_row;
    if !loops[0].reduces_rows() || loops.len() == MAX_LOOPS || !fits(&loops[0]) || !fits(next) {
        return false;
    }
    if costs.is_memory_bound && next.segment().is_some() && next.len / rows > MAX_TOTALLED_ROW {
        return false;
    }
    let written_here =
        |load: &&Access| loops.iter().flat_map(Loop::written).any(|buffer| buffer == load.buffer);
    let needs_all_rows = |load: &Access| {
        let mut totals = loops.iter().flat_map(|pass| &pass.accumulators);
        totals.any(|total| total.buffer == load.buffer && total.along != Along::Row)
    };
    let mut dependencies = next.loads.iter().filter(written_here).peekable();
    (dependencies.peek().is_some() || next.reduces_rows())
        && dependencies
            .all(|load| !needs_all_rows(load) && stays_in_row(load, rows, buffers[load.buffer].len / rows))
}

/// Whether each row of `load` reads only the same row of a buffer whose rows are `width` long.
fn stays_in_row(load: &Access, rows: usize, width: usize) -> bool {
    let Some((outer, inner)) = load.layout.split_rows(load.layout.len() / rows) else { return false };
    let (low, high) = inner.extent();
    load.shifts.is_empty()
        && (rows == 1 || outer.coalesced().innermost() == (rows, width as isize))
        && outer.offset + low >= 0
        && outer.offset + high < width as isize
}
