//! What the interpreter and the JIT both take: the inner loops of a pass, and their operands.

use crate::ir::Reduction;
use crate::ir::plan::Step;

/// All that a body depends on. Its cursors come in this order: loads, stores, accumulators, scalars.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub steps: Vec<Step>,
    /// For each load, whether it has a value a column, and not one a row.
    pub varying: Vec<bool>,
    /// For each load and then each store, whether its lanes lie as bf16.
    pub narrow: Vec<bool>,
    /// The registers to store.
    pub stores: Vec<usize>,
    /// `(op, whether it totals rows, register)`. A row's total is written; a column's is added to.
    pub accumulators: Vec<(Reduction, bool, usize)>,
}

impl Signature {
    pub fn store_cursor(&self, store: usize) -> usize {
        self.varying.len() + store
    }

    pub fn accumulator_cursor(&self, total: usize) -> usize {
        self.store_cursor(self.stores.len()) + total
    }

    pub fn scalar_cursor(&self, scalar: usize) -> usize {
        self.accumulator_cursor(self.accumulators.len()) + scalar
    }
}

/// Where an operand's lanes for the current row start, and the bytes to the next row's.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Cursor {
    pub at: *mut u8,
    pub row_step: isize,
}
