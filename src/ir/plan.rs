//! A compiled program: kernels in order, and a home for every buffer. A backend runs it.

use smallvec::SmallVec;

use super::{Arg, Attention, DType, Elementwise, Layout, Reduction};

/// Elements of a buffer, read or written in the row-major order of a layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: usize,
    pub layout: Layout,
    /// `(slot, stride)`: a slice's run-time start moves the offset by that stride.
    pub shifts: SmallVec<[(u32, isize); 1]>,
}

impl Access {
    pub fn dense(buffer: usize, shape: &[usize]) -> Self {
        Self { buffer, layout: Layout::dense(shape), shifts: SmallVec::new() }
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer, layout, shifts: self.shifts.clone() }
    }

    /// Whether it goes through a buffer of `len` elements once, in order.
    pub fn is_whole(&self, len: usize) -> bool {
        self.shifts.is_empty()
            && self.layout.offset == 0
            && self.layout.len() == len
            && self.layout.is_contiguous()
    }

    /// What the run-time arguments add to the layout's offset.
    pub fn shift(&self, args: &[Arg]) -> isize {
        self.shifts.iter().map(|&(slot, stride)| args[slot as usize].bits() as isize * stride).sum()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub len: usize,
    pub home: Home,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// No memory: a value that lives in registers, or has not been placed yet.
    Nowhere,
    /// No memory: each element is its own address.
    Iota,
    /// The input in this slot, from its offset on.
    Input(usize),
    /// This one of `Plan::results`.
    Result(usize),
    /// This byte offset in the arena.
    Arena(usize),
    /// Used inside one `Kernel::Loops` only, so a thread holds just the rows that it is working on.
    Tile,
}

/// One instruction of a loop's register program. It defines the register of its own position.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub action: Action,
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Action {
    /// From this one of the loop's loads.
    Load(usize),
    Const(u64),
    /// This one of the loop's scalars.
    Scalar(usize),
    Apply(Elementwise, SmallVec<[usize; 3]>),
}

/// How a reduction groups the elements of a loop, seen as rows of `Loop::cols`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Along {
    /// One result a row.
    Row,
    /// One row of results for each `segment` rows.
    Column { segment: usize },
}

#[derive(Clone, Debug)]
pub(crate) struct Accumulator {
    pub op: Reduction,
    pub along: Along,
    pub register: usize,
    pub buffer: usize,
}

/// One pass over `len` elements that runs a register program on each.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loop {
    pub len: usize,
    /// The length of a row, where a reduction fixes it.
    pub cols: Option<usize>,
    pub loads: Vec<Access>,
    /// The slots of its run-time scalars.
    pub scalars: Vec<usize>,
    pub steps: Vec<Step>,
    /// `(register, destination)`. An element's loads all come before its stores.
    pub stores: Vec<(usize, Access)>,
    pub accumulators: Vec<Accumulator>,
}

impl Loop {
    /// The rows that a column reduction takes together, if there is one.
    pub fn segment(&self) -> Option<usize> {
        self.accumulators.iter().find_map(|total| match total.along {
            Along::Column { segment } => Some(segment),
            Along::Row => None,
        })
    }

    pub fn reduces_rows(&self) -> bool {
        self.accumulators.iter().any(|total| total.along == Along::Row)
    }

    pub fn written(&self) -> impl Iterator<Item = usize> {
        self.stores.iter().map(|(_, to)| to.buffer).chain(self.accumulators.iter().map(|total| total.buffer))
    }
}

/// A kernel that a backend has ready-made. Inputs are those of the op of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Routine {
    /// The right operand may be of a narrower type. If that is u8, it is in blocks, and its layout counts values.
    /// So may the left one, of 16-bit floats, for a target with `half_products`.
    /// The right one may also have more axes than the product, and then stands for what it would be reshaped to.
    Matmul,
    Gather {
        axis: usize,
        site: usize,
    },
    Scatter {
        axis: usize,
        add: bool,
        site: usize,
    },
    Overwrite {
        axis: usize,
        start: usize,
    },
    Recurrence,
    CumSum {
        axis: usize,
    },
    ArgSort {
        axis: usize,
        descending: bool,
    },
    Host {
        slot: usize,
    },
    RequireFinite,
    Attention(Attention),
    /// Writes the gradients of queries, keys and values.
    AttentionGrad(Attention),
}

impl Routine {
    pub fn can_fail(self) -> bool {
        matches!(self, Self::Gather { .. } | Self::Scatter { .. } | Self::Host { .. } | Self::RequireFinite)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub routine: Routine,
    pub inputs: Vec<Access>,
    pub outputs: Vec<Access>,
}

#[derive(Clone, Debug)]
pub(crate) enum Kernel {
    /// Loops that may take turns on a few of their `rows` at a time: each needs only the same row of the others.
    Loops { rows: usize, loops: Vec<Loop> },
    /// A matmul's epilogue runs on each tile of the product as soon as that is complete.
    Call { call: Call, epilogue: Option<Loop> },
}

impl Kernel {
    pub fn call(&self) -> Option<&Call> {
        match self {
            Self::Call { call, .. } => Some(call),
            Self::Loops { .. } => None,
        }
    }

    pub fn loops(&self) -> &[Loop] {
        match self {
            Self::Loops { loops, .. } => loops,
            Self::Call { epilogue, .. } => epilogue.as_slice(),
        }
    }

    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        let by_call = self.call().into_iter().flat_map(|call| &call.inputs);
        by_call.chain(self.loops().iter().flat_map(|pass| &pass.loads))
    }

    pub fn written(&self) -> impl Iterator<Item = usize> {
        let by_call = self.call().into_iter().flat_map(|call| &call.outputs).map(|to| to.buffer);
        by_call.chain(self.loops().iter().flat_map(Loop::written))
    }
}

/// Memory that outlives the run.
#[derive(Clone, Debug)]
pub(crate) struct ResultBuffer {
    pub dtype: DType,
    pub len: usize,
    /// The slot of an input whose memory may serve, if nothing else holds it.
    pub donor: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    pub outputs: Vec<Access>,
    pub results: Vec<ResultBuffer>,
    pub arena_bytes: usize,
}
