//! One array that a loop reads or writes.
//!
//! A body handles only lanes that are adjacent or repeated. Any other stride, any narrow element type and
//! the iota reach it through a small copy, the stage. Only code for AVX-512 takes bf16 as it lies.

use std::ops::Range;

use crate::backend::cpu::Frame;
use crate::backend::cpu::lane::{Stored, with_lane};
use crate::backend::cpu::signature::Cursor;
use crate::ir::plan::{Access, Buffer, Home, Loop};
use crate::ir::{DType, Layout, with_element};

pub(super) struct Port {
    access: Access,
    dtype: DType,
    cols: usize,
    route: Route,
    /// For a buffer that lives in a tile: its offset in the thread's memory, and the bytes of a row.
    tile: Option<(usize, usize)>,
}

enum Route {
    Direct { row_starts: Layout, varies: bool },
    Staged,
    Iota,
}

/// Whether some operand's neighbours in memory lie in different rows.
pub(super) fn any_transposed(pass: &Loop, cols: usize) -> bool {
    let across = |(outer, inner): (Layout, Layout)| outer.innermost().1 == 1 && inner.innermost().1.abs() > 1;
    pass.accesses().any(|access| access.layout.split_rows(cols).is_some_and(across))
}

impl Port {
    /// `takes_bf16` says that the body can load and store adjacent lanes of that.
    pub fn new(access: &Access, buffer: &Buffer, cols: usize, is_store: bool, takes_bf16: bool) -> Self {
        let route = match access.layout.split_rows(cols) {
            _ if buffer.home == Home::Iota => Route::Iota,
            Some((row_starts, row)) if row.rank() <= 1 && buffer.dtype.wide() == buffer.dtype => {
                match row.innermost() {
                    (1, _) | (_, 1) => Route::Direct { row_starts, varies: true },
                    (_, 0) if !is_store => Route::Direct { row_starts, varies: false },
                    _ => Route::Staged,
                }
            }
            Some((row_starts, row))
                if takes_bf16 && buffer.dtype == DType::BF16 && row.innermost() == (cols, 1) =>
            {
                Route::Direct { row_starts, varies: true }
            }
            _ => Route::Staged,
        };
        Self {
            access: access.with_layout(access.layout.coalesced()),
            dtype: buffer.dtype,
            cols,
            route,
            tile: None,
        }
    }

    pub fn place_in_tile(&mut self, buffer: usize, offset: usize, row_bytes: usize) {
        if self.access.buffer == buffer {
            self.tile = Some((offset, row_bytes));
        }
    }

    /// For a load of all of `buffer`: its rows lie in a thread's memory instead, `pitch` elements apart.
    pub fn place_apart(&mut self, buffer: usize, pitch: usize) {
        if self.access.buffer == buffer {
            let rows = self.access.layout.len() / self.cols;
            self.route =
                Route::Direct { row_starts: Layout::from_axes([(rows, pitch as isize)], 0), varies: true };
            self.tile = Some((0, pitch * self.dtype.size()));
        }
    }

    /// Whether the body meets bf16 as it lies.
    pub fn is_narrow(&self) -> bool {
        !self.is_staged() && self.dtype == DType::BF16
    }

    /// Whether the body sees a value a column, and not one a row.
    pub fn varies(&self) -> bool {
        !matches!(self.route, Route::Direct { varies: false, .. })
    }

    pub fn is_staged(&self) -> bool {
        !matches!(self.route, Route::Direct { .. })
    }

    /// Where address 0 would lie. For the iota, whose buffer starts at null, this carries the shift.
    pub fn origin(&self, frame: &Frame, (local, first_row): (*mut u8, usize)) -> *mut u8 {
        match self.tile {
            Some((offset, row_bytes)) => local.wrapping_add(offset).wrapping_sub(first_row * row_bytes),
            None => frame
                .start(self.access.buffer)
                .wrapping_offset(self.access.shift(frame.args) * self.dtype.size() as isize),
        }
    }

    /// How many rows from `row` on start at equal distances.
    pub fn rows_at_one_stride(&self, row: usize) -> usize {
        match &self.route {
            Route::Direct { row_starts, .. } if row_starts.rank() > 1 => {
                row_starts.innermost().0 - row % row_starts.innermost().0
            }
            _ => usize::MAX,
        }
    }

    pub fn cursor(&self, origin: *mut u8, stage: *mut u8, row: usize, cols: &Range<usize>) -> Cursor {
        let Route::Direct { row_starts, varies } = &self.route else {
            return Cursor { at: stage, row_step: (cols.len() * self.dtype.wide().size()) as isize };
        };
        let size = self.dtype.size() as isize;
        let address = row_starts.address(row) + if *varies { cols.start as isize } else { 0 };
        Cursor { at: origin.wrapping_offset(address * size), row_step: row_starts.innermost().1 * size }
    }

    /// Calls `visit(position in the stage, address, stride, length)` on each run of a tile.
    #[inline(always)]
    fn for_each_run(
        &self,
        rows: &Range<usize>,
        cols: &Range<usize>,
        mut visit: impl FnMut(usize, isize, isize, usize),
    ) {
        let mut position = 0;
        let (rows, len) = match cols.len() == self.cols {
            true => (rows.start..rows.start + 1, rows.len() * self.cols),
            false => (rows.clone(), cols.len()),
        };
        for row in rows {
            self.access.layout.for_each_run(row * self.cols + cols.start, len, |address, stride, length| {
                visit(position, address, stride, length);
                position += length;
            });
        }
    }

    /// # Safety
    /// The tile lies within the access, whose buffer is at `origin`, and `stage` has room for its lanes.
    pub unsafe fn stage_in(&self, origin: *mut u8, stage: *mut u8, rows: &Range<usize>, cols: &Range<usize>) {
        if let Route::Iota = self.route {
            let shift = origin.addr() as isize / self.dtype.size() as isize;
            // Dropout's positions, which are counted in vectors if they are never wider than their lanes.
            if self.dtype == DType::U32 {
                return self.for_each_run(rows, cols, |position, address, stride, length| {
                    let mut value = (shift + address) as u32;
                    for i in 0..length {
                        // SAFETY: the caller's.
                        unsafe { stage.cast::<u32>().add(position + i).write(value) };
                        value = value.wrapping_add(stride as u32);
                    }
                });
            }
            return with_lane!(self.dtype, T => self.for_each_run(rows, cols, |position, address, stride, length| {
                for i in 0..length {
                    // SAFETY: the caller's.
                    unsafe { stage.cast::<T>().add(position + i).write((shift + address + i as isize * stride) as T) }
                }
            }));
        }
        // SAFETY: the caller's.
        with_element!(self.dtype, T => self.for_each_run(rows, cols, |position, address, stride, length| unsafe {
            let from = origin.cast::<T>().wrapping_offset(address);
            let to = stage.cast::<<T as Stored>::Lane>().add(position);
            match stride {
                0 => (0..length).for_each(|i| to.add(i).write((*from).to_lane())),
                1 => (0..length).for_each(|i| to.add(i).write((*from.add(i)).to_lane())),
                _ => (0..length).for_each(|i| to.add(i).write((*from.offset(i as isize * stride)).to_lane())),
            }
        }));
    }

    /// # Safety
    /// As for `stage_in`, and `stage` holds the tile.
    pub unsafe fn stage_out(
        &self,
        origin: *mut u8,
        stage: *mut u8,
        rows: &Range<usize>,
        cols: &Range<usize>,
    ) {
        // SAFETY: the caller's.
        with_element!(self.dtype, T => self.for_each_run(rows, cols, |position, address, stride, length| unsafe {
            let from = stage.cast::<<T as Stored>::Lane>().add(position);
            let to = origin.cast::<T>().wrapping_offset(address);
            match stride {
                1 => (0..length).for_each(|i| to.add(i).write(T::narrow(*from.add(i)))),
                _ => (0..length).for_each(|i| to.offset(i as isize * stride).write(T::narrow(*from.add(i)))),
            }
        }));
    }
}
