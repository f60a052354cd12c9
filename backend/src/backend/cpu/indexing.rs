//! Gather, scatter and overwrite. Every index is checked before it is used.

use std::sync::{Mutex, PoisonError};

use super::chunk::nth_chunk;
use super::lane::{Stored, with_combiner};
use super::{Frame, team};
use crate::error::{Error, Result};
use crate::ir::plan::Call;
use crate::ir::{DType, Element, Layout, Reduction, with_element};

/// The elements that are worth a task of their own.
pub(super) const TASK: usize = 1 << 14;

/// Goes through the positions of an index tensor, and finds where each leads in the indexed one.
struct Walk<'a> {
    frame: &'a Frame<'a>,
    call: &'a Call,
    /// The indexed tensor in the index's shape, with a stride of 0 along the axis.
    indexed: Layout,
    axis_size: usize,
    axis_stride: isize,
    site: usize,
}

impl<'a> Walk<'a> {
    fn new(call: &'a Call, indexed: &Layout, axis: usize, site: usize, frame: &'a Frame) -> Self {
        let mut flattened = Layout { shape: call.inputs[1].layout.shape.clone(), ..indexed.clone() };
        let axis_stride = std::mem::take(&mut flattened.strides[axis]);
        Self { frame, call, indexed: flattened, axis_size: indexed.shape[axis], axis_stride, site }
    }

    fn row_len(&self) -> usize {
        self.indexed.innermost().0
    }

    fn rows(&self) -> usize {
        self.indexed.len().checked_div(self.row_len()).unwrap_or(0)
    }

    /// Calls `visit(column, address, stride, length)` on each run of a row that has one index.
    ///
    /// # Safety
    /// See `Frame`.
    #[inline(always)]
    unsafe fn row(&self, row: usize, mut visit: impl FnMut(usize, isize, isize, usize)) -> Result<()> {
        let indices = &self.call.inputs[1];
        let row_len = self.row_len();
        let first = row * row_len;
        let index_start = indices.layout.address(first);
        let index_stride = indices.layout.innermost().1;
        let start = self.indexed.address(first);
        let stride = self.indexed.innermost().1;
        let (dtype, words) = (self.frame.dtype(indices), self.frame.origin::<u32>(indices));
        let length = if index_stride == 0 { row_len } else { 1 };
        let mut col = 0;
        while col < row_len {
            let address = index_start + col as isize * index_stride;
            // SAFETY: the address is that of one of the index tensor's elements.
            let index = unsafe {
                match dtype {
                    DType::U32 => i128::from(*words.offset(address)),
                    _ => {
                        with_element!(dtype, T => (*self.frame.origin::<T>(indices).offset(address)).to_scalar().to_int())
                    }
                }
            };
            if index < 0 || index >= self.axis_size as i128 {
                return Err(Error::Index {
                    index,
                    size: self.axis_size,
                    site: self.frame.args[self.site].site(),
                });
            }
            visit(col, start + col as isize * stride + index as isize * self.axis_stride, stride, length);
            col += length;
        }
        Ok(())
    }
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn gather(call: &Call, axis: usize, site: usize, frame: &Frame) -> Result<()> {
    let source = &call.inputs[0];
    let result = &call.outputs[0];
    let walk = Walk::new(call, &source.layout, axis, site, frame);
    let task_rows = TASK.div_ceil(walk.row_len());
    // The earliest task's error wins, whichever thread finds one first.
    let failure = Mutex::new(None);
    team::for_each(walk.rows().div_ceil(task_rows), |task| {
        let copy = |row| {
            // SAFETY: the walk gives addresses inside the source, and each task has its own rows of the result.
            with_element!(frame.dtype(source), T => unsafe {
                let (from, to) = (frame.origin::<T>(source), frame.origin::<T>(result).add(row * walk.row_len()));
                walk.row(row, |col, address, stride, length| match length {
                    1 => to.add(col).write(*from.offset(address)),
                    _ => copy_run(from.offset(address), stride, to.add(col), length),
                })
            })
        };
        if let Err(error) = nth_chunk(task, task_rows, walk.rows()).try_for_each(copy) {
            let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
            if failure.as_ref().is_none_or(|&(earlier, _)| task < earlier) {
                *failure = Some((task, error));
            }
        }
    });
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), |(_, error)| Err(error))
}

/// # Safety
/// `from` has `length` elements `stride` apart, and `to` has room for them.
#[inline(always)]
pub(super) unsafe fn copy_run<T: Copy>(from: *const T, stride: isize, to: *mut T, length: usize) {
    // SAFETY: the caller's.
    unsafe {
        match stride {
            0 => (0..length).for_each(|i| to.add(i).write(*from)),
            1 if length > 1 => to.copy_from_nonoverlapping(from, length),
            _ => (0..length).for_each(|i| to.add(i).write(*from.offset(i as isize * stride))),
        }
    }
}

/// Fills the result with the first input.
///
/// # Safety
/// See `Frame`. Both hold `T`.
pub(super) unsafe fn copy_base<T: Copy>(call: &Call, frame: &Frame) {
    let base = &call.inputs[0];
    let result = &call.outputs[0];
    let layout = base.layout.coalesced();
    let len = base.layout.len();
    team::for_each(len.div_ceil(TASK), |task| {
        let part = nth_chunk(task, TASK, len);
        let mut to = frame.origin::<T>(result).wrapping_add(part.start);
        // SAFETY: the result is dense and as long as the base, and each task has its own part of it.
        layout.for_each_run(part.start, part.len(), |address, stride, length| unsafe {
            copy_run(frame.origin::<T>(base).offset(address), stride, to, length);
            to = to.add(length);
        });
    });
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn overwrite(call: &Call, axis: usize, start: usize, frame: &Frame) {
    let base = &call.inputs[0];
    let values = &call.inputs[1];
    let result = &call.outputs[0];
    let start = frame.args[start].bits() as usize;
    assert!(start <= result.layout.shape[axis] - values.layout.shape[axis]);
    let offset = start as isize * result.layout.strides[axis];
    let places = Layout { shape: values.layout.shape.clone(), offset, ..result.layout.clone() };
    let (length, stride) = values.layout.innermost();
    let mut position = 0;
    // SAFETY: the places lie within the result, as just checked, and its last axis is contiguous. If it has the
    // base's memory, the planner has made sure that the base is dense and that the values lie elsewhere.
    with_element!(frame.dtype(result), T => unsafe {
        if frame.origin::<T>(base) != frame.origin::<T>(result) {
            copy_base::<T>(call, frame);
        }
        values.layout.for_each_run(0, values.layout.len(), |from, _, _| {
            let to = frame.origin::<T>(result).offset(places.address(position));
            copy_run(frame.origin::<T>(values).offset(from), stride, to, length);
            position += length;
        });
    });
}

/// One thread places the values, in order, so that repeated indices give one result.
///
/// # Safety
/// See `Frame`.
pub(super) unsafe fn scatter(
    call: &Call,
    axis: usize,
    reduce: Option<Reduction>,
    site: usize,
    frame: &Frame,
) -> Result<()> {
    // SAFETY: the caller's, and the result's type is that of the base and the values.
    with_element!(frame.dtype(&call.outputs[0]), T => unsafe {
        match reduce {
            None => scatter_as::<T>(call, axis, site, frame, |_, new| new),
            Some(op) => with_combiner!(op, combine => scatter_as::<T>(call, axis, site, frame, |old, new| {
                T::narrow(combine(old.to_lane(), new.to_lane()))
            })),
        }
    })
}

unsafe fn scatter_as<T: Copy>(
    call: &Call,
    axis: usize,
    site: usize,
    frame: &Frame,
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let values = &call.inputs[2];
    let result = &call.outputs[0];
    // SAFETY: the caller's.
    unsafe { copy_base::<T>(call, frame) };
    let walk = Walk::new(call, &result.layout, axis, site, frame);
    // SAFETY: the walk gives addresses inside the result, and the values have the index's shape.
    (0..walk.rows()).try_for_each(|row| unsafe {
        let first = frame.origin::<T>(values).offset(values.layout.address(row * walk.row_len()));
        let (step, origin) = (values.layout.innermost().1, frame.origin::<T>(result));
        walk.row(row, |col, address, stride, length| {
            let (from, to) = (first.offset(col as isize * step), origin.offset(address));
            match (step, stride) {
                _ if length == 1 => *to = combine(*to, *from),
                (1, 1) => (0..length).for_each(|i| *to.add(i) = combine(*to.add(i), *from.add(i))),
                _ => (0..length as isize).for_each(|i| {
                    *to.offset(i * stride) = combine(*to.offset(i * stride), *from.offset(i * step))
                }),
            }
        })
    })
}
