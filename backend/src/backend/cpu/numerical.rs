//! Shares the batch of an FFT or a factorization among threads. The kernels are those of `shapewise-numerics`.
//!
//! They are the only ones, so the other devices copy their operands here.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use shapewise_numerics::{Failure, Job, Real};

use super::{Frame, team};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::ir::plan::Call;
use crate::ir::{DType, Element, Layout, Numerical, count};
use crate::memory::try_zeros;

const MAX_TASKS: usize = 32;
/// About the multiply-adds that are worth a task.
const TASK_WORK: usize = 1 << 16;
/// The fewest right-hand sides for a task. With fewer, reading the matrix would take most of the time.
const TASK_ROWS: usize = 64;

/// From the numbers of an input and of an item to its elements.
type Items<'a, T> = &'a (dyn Fn(usize, usize) -> &'a [T] + Sync);

/// # Safety
/// See `Frame`.
pub(super) unsafe fn run(op: Numerical, call: &Call, frame: &Frame) -> Result<()> {
    // SAFETY: it requires the same, and each is called with the call's element type.
    unsafe {
        match frame.dtype(&call.outputs[0]) {
            DType::F32 => run_as::<f32>(op, call, frame),
            _ => run_as::<f64>(op, call, frame),
        }
    }
}

/// # Safety
/// See `Frame`. `T` is the element type of all operands.
unsafe fn run_as<T: Real>(op: Numerical, call: &Call, frame: &Frame) -> Result<()> {
    let first = &call.inputs[0].layout;
    let leading = first.rank() - op.item_rank();
    let batches: Vec<Layout> = call.inputs.iter().map(|input| input.layout.leading(leading)).collect();
    let items = |which: usize, item: usize| {
        let input = &call.inputs[which];
        let len = count(&input.layout.shape[leading..]);
        if len == 0 {
            return &[][..];
        }
        // SAFETY: lowering has made each item contiguous, so these are the access's own elements.
        unsafe {
            std::slice::from_raw_parts(frame.origin::<T>(input).offset(batches[which].address(item)), len)
        }
    };
    let to = &call.outputs[0];
    // SAFETY: the output is dense, not empty, and this kernel's alone.
    let results = unsafe { std::slice::from_raw_parts_mut(frame.first::<T>(to), to.layout.len()) };
    share_out(op, &first.shape, &items, results)
}

/// The same for dense arrays on the host. The result has `shape`.
pub(in crate::backend) fn on_arrays(op: Numerical, inputs: &[Array], shape: &[usize]) -> Result<Array> {
    match inputs[0].dtype {
        DType::F32 => on_arrays_of::<f32>(op, inputs, shape),
        _ => on_arrays_of::<f64>(op, inputs, shape),
    }
}

fn on_arrays_of<T: Real + Element>(op: Numerical, inputs: &[Array], shape: &[usize]) -> Result<Array> {
    let first = &inputs[0].layout.shape;
    let items = |which: usize, item: usize| {
        let len = count(&inputs[which].layout.shape[first.len() - op.item_rank()..]);
        &inputs[which].elements::<T>()[item * len..][..len]
    };
    let mut results = try_zeros::<T>(count(shape))?;
    if !results.is_empty() {
        share_out(op, first, &items, &mut results)?;
    }
    Ok(Array::from_vec(results, shape))
}

struct Task<'a, T> {
    items: Range<usize>,
    /// If it solves for only some right-hand sides of one item: their elements.
    part: Option<Range<usize>>,
    results: &'a mut [T],
    failure: Option<Failure>,
}

/// `shape` is that of the first input. A failure is that of the first item that fails, whichever thread comes to it.
fn share_out<T: Real>(op: Numerical, shape: &[usize], items: Items<T>, results: &mut [T]) -> Result<()> {
    let batch = &shape[..shape.len() - op.item_rank()];
    let cols = shape[shape.len() - 1];
    let tasks: Vec<Mutex<Task<T>>> =
        tasks(op, count(batch), cols, results).into_iter().map(Mutex::new).collect();
    team::for_each(tasks.len(), |at| {
        let task = &mut *tasks[at].lock().unwrap_or_else(PoisonError::into_inner);
        let input = |which: usize, item: usize| match &task.part {
            Some(part) if which == 1 => &items(which, item)[part.clone()],
            _ => items(which, item),
        };
        let job = Job { op, cols, items: task.items.clone(), input: &input, results: task.results };
        task.failure = T::run(job).err();
    });
    let failure = |task: Mutex<Task<T>>| task.into_inner().unwrap_or_else(PoisonError::into_inner).failure;
    match tasks.into_iter().find_map(failure) {
        Some(failure) => Err(explain(op, batch, failure)),
        None => Ok(()),
    }
}

/// Whole items, but a large solve is cut between its right-hand sides. That cut depends on the item's shape alone.
fn tasks<T>(op: Numerical, items: usize, cols: usize, results: &mut [T]) -> Vec<Task<'_, T>> {
    let item_len = results.len() / items;
    let work_per_element = if op.is_fft() { 8 } else { cols.max(8) };
    let rows = item_len / cols.max(1);
    let mut tasks = Vec::new();
    if op.is_solve() && rows >= 2 * TASK_ROWS && TASK_ROWS * cols * cols >= TASK_WORK {
        let part_len = rows.div_ceil(MAX_TASKS).next_multiple_of(TASK_ROWS) * cols;
        for (item, results) in results.chunks_mut(item_len).enumerate() {
            for (at, results) in results.chunks_mut(part_len).enumerate() {
                let part = at * part_len..at * part_len + results.len();
                tasks.push(Task { items: item..item + 1, part: Some(part), results, failure: None });
            }
        }
    } else {
        let per_task = items.div_ceil(MAX_TASKS).max(TASK_WORK.div_ceil(item_len * work_per_element));
        for (at, results) in results.chunks_mut(per_task * item_len).enumerate() {
            let items = at * per_task..at * per_task + results.len() / item_len;
            tasks.push(Task { items, part: None, results, failure: None });
        }
    }
    tasks
}

fn explain(op: Numerical, batch: &[usize], Failure { item, problem }: Failure) -> Error {
    let mut position = vec![0; batch.len()];
    let mut rest = item;
    for (index, size) in position.iter_mut().zip(batch).rev() {
        *index = rest % size;
        rest /= size;
    }
    let place = if batch.is_empty() { String::new() } else { format!(" at {position:?}") };
    // No user calls it by that name.
    let name = if op == Numerical::Lu { "solve, inverse or determinant" } else { op.name() };
    Error::matrix(name, format!("the matrix{place} {problem}"))
}
