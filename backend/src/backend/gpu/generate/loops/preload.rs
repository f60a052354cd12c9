//! Loads that are issued well before their use. The compiler moves no load past a store or a barrier, and a thread needs
//! several in flight for the GPU to reach its bandwidth.

use crate::backend::gpu::generate::Generator;
use crate::ir::DType;
use crate::ir::plan::{Access, Home, Loop};

/// The registers of a thread that a batch of loads should fill.
pub(super) const BATCH_REGISTERS: usize = 32;
/// The most turns of a loop in one batch, since each adds to the code.
const MOST_TURNS: usize = 8;

/// How a thread holds its neighbouring elements of one access.
#[derive(Clone)]
pub(in crate::backend::gpu::generate) struct Preload {
    pub from: Access,
    dtype: DType,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    /// All lanes have the same element.
    Single,
    Pack(usize),
    /// Words with two 16-bit floats each. They are taken apart only when used, or that would wait for the load.
    Pairs(usize),
}

impl Preload {
    /// The type and the number of what is moved.
    pub fn moved(&self) -> (DType, usize) {
        match self.form {
            Form::Single => (self.dtype, 1),
            Form::Pack(lanes) => (self.dtype, lanes),
            Form::Pairs(words) => (DType::U32, words),
        }
    }

    pub fn bytes(&self) -> usize {
        let (dtype, len) = self.moved();
        dtype.size() * len
    }

    pub fn registers(&self) -> usize {
        let (dtype, len) = self.moved();
        dtype.size().div_ceil(4) * len
    }

    /// The type of a variable that holds it.
    pub fn holder(&self) -> String {
        let (dtype, len) = self.moved();
        format!("Pack<{dtype}, {len}>")
    }

    /// An expression that loads it from `address`.
    pub fn load(&self, address: &str) -> String {
        let (dtype, len) = self.moved();
        format!("load<{len}>((const {dtype}*){address})")
    }

    /// The lane `e` of a `variable` that holds it.
    pub fn lane(&self, variable: &str) -> String {
        match self.form {
            Form::Single => format!("{variable}.at[0]"),
            Form::Pack(_) => format!("{variable}.at[e]"),
            Form::Pairs(_) => format!("half_of<{}>({variable}, e)", self.dtype),
        }
    }
}

/// Cuts `turns` into equal batches whose `preloads` fit so many `registers`. Returns their number, and the turns of each.
pub(super) fn batches(turns: usize, preloads: &[Preload], registers: usize) -> [usize; 2] {
    let each: usize = preloads.iter().map(Preload::registers).sum();
    let batches = turns.div_ceil(registers.checked_div(each).unwrap_or(1).clamp(1, MOST_TURNS));
    [batches, turns.div_ceil(batches)]
}

impl Generator<'_> {
    /// `None` if the `lanes` do not come in one load.
    pub(in crate::backend::gpu::generate) fn preload(
        &mut self,
        from: &Access,
        lanes: usize,
    ) -> Option<Preload> {
        let dtype = self.dtype(from);
        let (run, stride) = from.layout.coalesced().innermost();
        let form = if self.buffers[from.buffer].home == Home::Iota {
            return None;
        } else if lanes == 1 || (stride == 0 && run.is_multiple_of(lanes)) {
            Form::Single
        } else if !self.comes_in_packs(from, lanes) {
            return None;
        } else if dtype.size() == 2 {
            Form::Pairs(lanes / 2)
        } else {
            Form::Pack(lanes)
        };
        Some(Preload { from: from.clone(), dtype, form })
    }

    /// Those of the loads of `pass` that none of `loops` writes.
    pub(super) fn preloads(&mut self, pass: &Loop, loops: &[Loop], lanes: usize) -> Vec<Preload> {
        let is_written = |from: &Access| loops.iter().flat_map(Loop::written).any(|to| to == from.buffer);
        pass.loads
            .iter()
            .filter(|from| !is_written(from))
            .filter_map(|from| self.preload(from, lanes))
            .collect()
    }

    /// An expression that loads the elements from the position `first` on.
    pub(in crate::backend::gpu::generate) fn load_at(&mut self, preload: &Preload, first: &str) -> String {
        preload.load(&format!("&{}", self.element(&preload.from, first)))
    }
}
