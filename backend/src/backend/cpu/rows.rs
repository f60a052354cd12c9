//! Whole rows of a table: by index, and out of an encoding. An index is read once for its row.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Frame` states")]

use super::batched::Batched;
use super::chunk::{MANY_TASKS, nth_chunk};
use super::indexing::{TASK, copy_base, copy_run};
use super::lane::{Lane, Stored};
use super::{Frame, Isa, team};
use crate::backend::Codec;
use crate::error::{Error, Result};
use crate::ir::plan::{Access, Call};
use crate::ir::{DType, Element, Encoding, with_element};

/// Narrower rows cost less than reading their index again for each task of a scatter.
const SHARED_WIDTH: usize = 32;

/// Indices that are known to lie in their table.
struct Checked<'a> {
    access: &'a Access,
    frame: &'a Frame<'a>,
}

impl<'a> Checked<'a> {
    unsafe fn new(access: &'a Access, size: usize, site: usize, frame: &'a Frame) -> Result<Self> {
        let indices = Self { access, frame };
        match (0..indices.len()).map(|at| indices.value(at)).find(|index| !(0..size as i128).contains(index))
        {
            Some(index) => Err(Error::Index { index, size, site: frame.args[site].site() }),
            None => Ok(indices),
        }
    }

    fn len(&self) -> usize {
        self.access.layout.shape[0]
    }

    #[inline(always)]
    unsafe fn value(&self, at: usize) -> i128 {
        let address = self.access.layout.offset + at as isize * self.access.layout.strides[0];
        with_element!(self.frame.dtype(self.access), T => (*self.frame.origin::<T>(self.access).offset(address)).to_scalar().to_int())
    }

    #[inline(always)]
    unsafe fn get(&self, at: usize) -> usize {
        self.value(at) as usize
    }
}

pub(super) unsafe fn gather(call: &Call, site: usize, frame: &Frame) -> Result<()> {
    let [table, result] = [&call.inputs[0], &call.outputs[0]].map(Batched::new);
    let indices = Checked::new(&call.inputs[1], table.rows, site, frame)?;
    let task_rows = TASK.div_ceil(table.cols);
    team::for_each(result.rows.div_ceil(task_rows), |task| {
        with_element!(frame.dtype(&call.inputs[0]), T => {
            let [from, to] = [&table, &result].map(|rows| rows.matrix::<T>(frame, 0));
            for row in nth_chunk(task, task_rows, result.rows) {
                copy_run(from.at(indices.get(row), 0), from.col_stride, to.at(row, 0), table.cols);
            }
        });
    });
    Ok(())
}

/// Each row of the result has one task, which goes through the indices in order. So repeated ones give one result.
pub(super) unsafe fn scatter(call: &Call, add: bool, site: usize, isa: Isa, frame: &Frame) -> Result<()> {
    let [rows, result] = [&call.inputs[2], &call.outputs[0]].map(Batched::new);
    let indices = Checked::new(&call.inputs[1], result.rows, site, frame)?;
    let dtype = frame.dtype(&call.outputs[0]);
    with_element!(dtype, T => copy_base::<T>(call, frame));
    let tasks =
        if rows.cols < SHARED_WIDTH { 1 } else { (rows.rows * rows.cols / TASK).clamp(1, MANY_TASKS) };
    team::for_each(tasks.next_power_of_two(), |task| {
        let own = (0..indices.len()).map(|at| [at, indices.get(at)]);
        let own = own.filter(|[_, index]| index & (tasks.next_power_of_two() - 1) == task);
        if dtype == DType::F32 {
            isa.vectorize(
                #[inline(always)]
                |_| place::<f32>(own, [&rows, &result], add, frame),
            );
        } else {
            with_element!(dtype, T => place::<T>(own, [&rows, &result], add, frame));
        }
    });
    Ok(())
}

/// Each of `moves` is a row of the first operand, and the row of the second that it goes to.
#[inline(always)]
unsafe fn place<T: Stored>(
    moves: impl Iterator<Item = [usize; 2]>,
    operands: [&Batched; 2],
    add: bool,
    frame: &Frame,
) {
    let width = operands[0].cols;
    let [rows, result] = operands.map(|operand| operand.matrix::<T>(frame, 0));
    let sum = |old: T, new: T| T::narrow(old.to_lane().add(new.to_lane()));
    for [row, index] in moves {
        let from = rows.at(row, 0);
        let to = result.at(index, 0);
        match rows.col_stride {
            stride if !add => copy_run(from, stride, to, width),
            1 => {
                for col in 0..width {
                    *to.add(col) = sum(*to.add(col), *from.add(col));
                }
            }
            _ => (0..width).for_each(|col| *to.add(col) = sum(*to.add(col), *rows.at(row, col))),
        }
    }
}

pub(super) unsafe fn decode(call: &Call, encoding: Encoding, isa: Isa, frame: &Frame) {
    let blocks = &call.inputs[0];
    let result = &call.outputs[0];
    let len = result.layout.len();
    let decode = Codec::of(encoding).decode;
    team::for_each(len.div_ceil(TASK), |task| {
        let part = nth_chunk(task, TASK, len);
        let from = frame.origin::<u8>(blocks).offset(blocks.layout.offset);
        decode(from, part.start, part.len(), frame.origin::<f32>(result).add(part.start), isa);
    });
}
