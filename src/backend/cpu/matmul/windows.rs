//! A right operand whose rows and columns each span several axes: the windows of a convolution. They are packed
//! straight from the image, and never laid out as a matrix.

use super::kernels::Kernels;
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::simd::Real;
use crate::backend::cpu::{Frame, Isa};
use crate::backend::try_collect;
use crate::error::Result;
use crate::ir::Layout;
use crate::ir::plan::Access;

/// The columns that are copied at once where they are neighbours.
const RUN: usize = 4;

pub(super) struct Windows {
    access: Access,
    /// An element's address is the sum of those of its matrix, its row and its column.
    starts: Layout,
    rows: Vec<isize>,
    cols: Layout,
    isa: Isa,
}

impl Windows {
    pub fn new(access: &Access, depth: usize, cols: usize, isa: Isa) -> Result<Self> {
        let (outer, cols) = access.layout.split_rows(cols).expect("the compiler has checked the columns");
        let (starts, rows) = outer.split_rows(depth).expect("the compiler has checked the rows");
        let rows = try_collect((0..depth).map(|row| rows.address(row)))?;
        Ok(Self { access: access.clone(), starts, rows, cols, isa })
    }

    /// As `Kernels::pack_panels`, from `[k, col]` on.
    ///
    /// # Safety
    /// See `Frame` and `Kernels`.
    pub unsafe fn pack<T: Real>(
        &self,
        kernels: &Kernels<T>,
        frame: &Frame,
        batch: usize,
        [k, col]: [usize; 2],
        [depth, cols]: [usize; 2],
        to: *mut T,
    ) {
        let matrix = frame.origin::<T>(&self.access).wrapping_offset(self.starts.address(batch));
        let panel = kernels.panel;
        let rows = &self.rows[k..k + depth];
        // SAFETY: each sum of addresses is that of an element of the access, and the panels have room for whole vectors.
        self.isa.vectorize(
            #[inline(always)]
            |_| unsafe {
                for run in chunks(0..cols.next_multiple_of(kernels.lanes).next_multiple_of(RUN), RUN) {
                    let to = to.add(run.start / panel * panel * depth + run.start % panel);
                    // Past the end, the last column again: its products are never stored.
                    let places: [isize; RUN] =
                        std::array::from_fn(|i| self.cols.address(col + (run.start + i).min(cols - 1)));
                    let targets = rows.iter().enumerate().map(|(at, &row)| {
                        (matrix.wrapping_offset(row), to.add(at * panel).cast::<[T; RUN]>())
                    });
                    if places.is_sorted_by(|a, b| a + 1 == *b) {
                        targets.for_each(|(row, to)| to.write(*row.wrapping_offset(places[0]).cast()));
                    } else {
                        targets.for_each(|(row, to)| {
                            to.write(std::array::from_fn(|i| *row.wrapping_offset(places[i])))
                        });
                    }
                }
            },
        );
    }
}
