//! Ops that run along each line of an axis: cumulative sums and recurrences.

use super::chunk::nth_chunk;
use super::lane::{Lane, with_lane};
use super::{Frame, Isa, team};
use crate::ir::plan::{Access, Call};
use crate::ir::{Layout, Scalar};

/// The elements that are worth a task of their own.
const TASK: usize = 1 << 13;

/// The lines along one axis of a call's input, and those of its output, cut into tasks.
pub(super) struct Lines<'a> {
    call: &'a Call,
    axis: usize,
    /// That of an input's line.
    pub len: usize,
    input_starts: Layout,
    output_starts: Layout,
}

pub(super) struct Line<T> {
    start: *mut T,
    stride: isize,
}

impl<T> Line<T> {
    #[inline(always)]
    pub fn at(&self, position: usize) -> *mut T {
        self.start.wrapping_offset(position as isize * self.stride)
    }
}

impl<'a> Lines<'a> {
    pub fn new(call: &'a Call, axis: usize) -> Self {
        let input = &call.inputs[0].layout;
        let output = &call.outputs[0].layout;
        Self {
            call,
            axis,
            len: input.shape[axis],
            input_starts: input.without(axis),
            output_starts: output.without(axis),
        }
    }

    pub fn tasks(&self) -> usize {
        self.input_starts.len().div_ceil(TASK.div_ceil(self.len))
    }

    /// Each line of a task in the input, which holds `T`, and in the output, which holds `R`.
    pub fn of_task<T, R>(&self, task: usize, frame: &Frame) -> impl Iterator<Item = (Line<T>, Line<R>)> {
        fn line<T>(access: &Access, axis: usize, start: isize, frame: &Frame) -> Line<T> {
            Line {
                start: frame.origin::<T>(access).wrapping_offset(start),
                stride: access.layout.strides[axis],
            }
        }
        nth_chunk(task, TASK.div_ceil(self.len), self.input_starts.len()).map(move |at| {
            let from = line(&self.call.inputs[0], self.axis, self.input_starts.address(at), frame);
            (from, line(&self.call.outputs[0], self.axis, self.output_starts.address(at), frame))
        })
    }
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn cumsum(call: &Call, axis: usize, frame: &Frame) {
    // SAFETY: the caller's. The graph widens the input to a lane type, which is also the result's.
    with_lane!(frame.dtype(&call.inputs[0]), T => unsafe { cumsum_of::<T>(&Lines::new(call, axis), frame) });
}

unsafe fn cumsum_of<T: Lane>(lines: &Lines, frame: &Frame) {
    team::for_each(lines.tasks(), |task| {
        for (from, to) in lines.of_task::<T, T>(task, frame) {
            // Floats are totalled in f64, where a long sum does not stall.
            let mut float = 0.0;
            let mut exact = T::default();
            for at in 0..lines.len {
                // SAFETY: the line has `len` elements.
                let value = unsafe { *from.at(at) };
                let total = if let Scalar::Float(x) = value.to_scalar() {
                    float += x;
                    T::from_scalar(Scalar::Float(float))
                } else {
                    exact = exact.add(value);
                    exact
                };
                // SAFETY: as has the result's, which only this task writes.
                unsafe { to.at(at).write(total) };
            }
        }
    });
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
    let factors = &call.inputs[0];
    let terms = &call.inputs[1];
    let states = &call.outputs[0];
    let [outer, steps, inner] = states.layout.shape[..] else { unreachable!("a recurrence has three axes") };
    let parts = inner.div_ceil(LINES);
    team::for_each(outer * parts, |task| {
        let lines = nth_chunk(task % parts, LINES, inner);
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
                    let factors = at(factors, step);
                    let terms = at(terms, step);
                    let last = at(states, step - 1);
                    let next = at(states, step);
                    for i in 0..lines.len() as isize {
                        let kept = (*factors.offset(i * factor_stride)).mul(*last.offset(i));
                        next.offset(i).write(kept.add(*terms.offset(i * term_stride)));
                    }
                }
            },
        );
    });
}
