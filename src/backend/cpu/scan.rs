//! Ops that take each line along an axis as a whole: cumulative sums, recurrences and sorting.

use super::lane::{Lane, with_lane};
use super::loops::stretch;
use super::{Frame, Isa, team};
use crate::ir::plan::{Access, Call};
use crate::ir::{DType, Element, Scalar, with_element};

/// The elements that are worth a task of their own.
const TASK: usize = 1 << 13;

/// Replaces each line of `T`s by the `R`s that `transform` appends to an empty list.
///
/// # Safety
/// See `Frame`. The call's input holds `T` and its output `R`, in one shape.
unsafe fn map_lines<T: Copy, R>(
    call: &Call,
    axis: usize,
    frame: &Frame,
    transform: impl Fn(&[T], &mut Vec<R>) + Sync,
) {
    let (source, result) = (&call.inputs[0], &call.outputs[0]);
    let (len, source_starts, result_starts) =
        (source.layout.shape[axis], source.layout.without(axis), result.layout.without(axis));
    let (lines, task_lines) = (source_starts.len(), TASK.div_ceil(len));
    team::for_each(lines.div_ceil(task_lines), |task| {
        let (mut values, mut results) = (Vec::with_capacity(len), Vec::with_capacity(len));
        for line in stretch(task, task_lines, lines) {
            // SAFETY: both lines have `len` elements at their strides, and each line has one task.
            unsafe {
                let from = frame.origin::<T>(source).offset(source_starts.address(line));
                values.clear();
                values.extend((0..len as isize).map(|i| *from.offset(i * source.layout.strides[axis])));
                transform(&values, &mut results);
                let to = frame.origin::<R>(result).offset(result_starts.address(line));
                (0..len as isize)
                    .zip(results.drain(..))
                    .for_each(|(i, value)| to.offset(i * result.layout.strides[axis]).write(value));
            }
        }
    });
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn cumsum(call: &Call, axis: usize, frame: &Frame) {
    fn running<T: Lane>(values: &[T], totals: &mut Vec<T>) {
        // Floats are totalled in f64, where a long sum does not stall.
        let (mut float, mut exact) = (0.0, T::default());
        totals.extend(values.iter().map(|&value| match value.to_scalar() {
            Scalar::Float(x) => {
                float += x;
                T::from_scalar(Scalar::Float(float))
            }
            Scalar::Int(_) => {
                exact = exact.add(value);
                exact
            }
        }));
    }
    // SAFETY: the graph widens a cumulative sum's input to a lane type, which is also its result's.
    with_lane!(frame.dtype(&call.inputs[0]), T => unsafe { map_lines::<T, T>(call, axis, frame, running) });
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn argsort(call: &Call, axis: usize, descending: bool, frame: &Frame) {
    let order = |values: &[u64], positions: &mut Vec<u32>| {
        positions.extend(0..values.len() as u32);
        positions.sort_by_key(|&i| if descending { !values[i as usize] } else { values[i as usize] });
    };
    // SAFETY: the input holds `T`, and the result u32.
    with_element!(frame.dtype(&call.inputs[0]), T => unsafe {
        map_lines::<T, u32>(call, axis, frame, |values, positions| order(&values.iter().map(|&x| rank(x)).collect::<Vec<_>>(), positions));
    });
}

/// A number that sorts as `value` does, with NaN last and both zeros equal.
fn rank<T: Element>(value: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    match value.to_scalar() {
        Scalar::Float(x) if x.is_nan() => u64::MAX,
        Scalar::Float(x) if x < 0.0 => !x.to_bits(),
        Scalar::Float(x) => x.to_bits() | SIGN,
        Scalar::Int(n) if T::DTYPE == DType::U64 => n as u64,
        Scalar::Int(n) => n as u64 ^ SIGN,
    }
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn recurrence(call: &Call, isa: Isa, frame: &Frame) {
    // SAFETY: the caller's, and all three have the result's type.
    with_lane!(frame.dtype(&call.outputs[0]), T => unsafe { recurrence_of::<T>(call, isa, frame) })
}

unsafe fn recurrence_of<T: Lane>(call: &Call, isa: Isa, frame: &Frame) {
    /// The lines that a task advances together.
    const LINES: usize = 1024;
    let (factors, terms, states) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
    let [outer, steps, inner] = states.layout.shape[..] else { unreachable!("a recurrence has three axes") };
    let parts = inner.div_ceil(LINES);
    team::for_each(outer * parts, |task| {
        let lines = stretch(task % parts, LINES, inner);
        let at = |of: &Access, step: usize| {
            frame
                .origin::<T>(of)
                .wrapping_offset(of.layout.address((task / parts * steps + step) * inner + lines.start))
        };
        let [factor_stride, term_stride] = [factors, terms].map(|input| input.layout.strides[2]);
        // SAFETY: each pointer leads to this task's lines at one step, and the result is dense.
        isa.vectorize(
            #[inline(always)]
            |_| unsafe {
                (0..lines.len() as isize)
                    .for_each(|i| at(states, 0).offset(i).write(*at(terms, 0).offset(i * term_stride)));
                for step in 1..steps {
                    let (factors, terms, last, next) =
                        (at(factors, step), at(terms, step), at(states, step - 1), at(states, step));
                    for i in 0..lines.len() as isize {
                        let kept = (*factors.offset(i * factor_stride)).mul(*last.offset(i));
                        next.offset(i).write(kept.add(*terms.offset(i * term_stride)));
                    }
                }
            },
        );
    });
}
