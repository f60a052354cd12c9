//! A compiled program: kernels in order, and a home for every buffer. A backend runs it.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Arg, Attention, Cell, ConvPass, Convolution, DType, Dims, Elementwise, Encoding, Layout, Origin, Pages,
    Pool, Reduction, Requirement, Slidings,
};

/// Elements of a buffer, read or written in the row-major order of a layout.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: usize,
    pub layout: Layout,
    /// `(slot, stride)`: a slice's run-time start moves the offset by that stride.
    pub shifts: SmallVec<[(u32, isize); 1]>,
}

impl Clone for Access {
    fn clone(&self) -> Self {
        self.with_layout(self.layout.clone())
    }
}

impl Access {
    pub fn dense(buffer: usize, shape: &[usize]) -> Self {
        Self { buffer, layout: Layout::dense(shape), shifts: SmallVec::new() }
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer, layout, shifts: SmallVec::from_slice(&self.shifts) }
    }

    /// The bytes of a matrix in blocks, whose access counts its values.
    pub fn blocks(&self, encoding: Encoding) -> Self {
        self.with_layout(Layout::dense(&[self.layout.len() / encoding.values * encoding.bytes]))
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
    /// Whether a layer multiplies by it, so that later runs are likely to as well.
    pub is_weights: bool,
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
    /// Used inside one kernel only, so a thread holds just the rows that it is working on.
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

/// A reduction of one register into a buffer.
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
    pub origin: Origin,
}

impl Loop {
    /// The loads, then the stores.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.loads.iter().chain(self.stores.iter().map(|(_, to)| to))
    }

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

/// A kernel that a backend has ready-made. Inputs are those of the op of the same name, and results are not rounded.
#[derive(Clone, Debug)]
pub(crate) enum Routine {
    /// The right operand may be of 16-bit floats, or in an encoding, and its layout then counts values. The left one
    /// may be of 16-bit floats for a target with `half_products` or `bf16_kernels`.
    Matmul(Option<Encoding>),
    /// `(left, right, bias)` for `Composite::GeluLinear`, as matrices. It writes GELU's input if it has a second output.
    GeluMatmul,
    /// `(left, right, GELU's input)`, of which the last is contiguous. The results of both are rounded.
    GeluMatmulGrad,
    /// `(x, weights, index)`, with weights as for `Matmul`: `[k, matrices n]` if transposed, and otherwise `[matrices n, k]`.
    /// Their axis `k` and all else are contiguous.
    RoutedLinear {
        transposed: bool,
        encoding: Option<Encoding>,
    },
    /// `(the transpose of dy, x, index)`, of which `dy` and the others are contiguous.
    RoutedWeightGrad,
    /// Its input is contiguous.
    Decode(Encoding),
    /// The images lie `as_pixels`. So does the weight for a target with `filters_last`, and otherwise it is contiguous.
    Convolution(ConvPass, Convolution),
    /// The same goes for the images of these. A max pool writes its winners if it has a second output.
    Pool(Pool, Slidings),
    PoolGrad(Pool, Slidings),
    /// Images of any layout become bf16 with their channels last, with zeros `before` each axis of positions. Their other ends,
    /// and the channels, are cut or filled with zeros to the result's shape. Only for a target with `half_products`.
    PadImages {
        before: Dims,
    },
    GatherRows {
        site: usize,
    },
    ScatterRows {
        add: bool,
        site: usize,
    },
    Gather {
        axis: usize,
        site: usize,
    },
    Scatter {
        axis: usize,
        reduce: Option<Reduction>,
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
    /// It gets only the inputs that it reads, and each of their items is contiguous.
    Numerical(super::Numerical),
    Host {
        slot: usize,
    },
    RequireFinite,
    Check {
        requirement: Requirement,
        site: usize,
    },
    /// The carries are contiguous, and a stacked output is `[steps, pitch]`. After the results comes a spare buffer for
    /// each carry.
    ForLoop {
        for_loop: Arc<super::ForLoop>,
        slot: usize,
        target: Box<super::Target>,
    },
    /// It writes its softmaxes if it has a second output.
    Attention(Attention),
    AttentionGrad(Attention),
    /// All operands of these two are contiguous, apart from a bias. The block table may be a whole `Home::Iota`.
    PagedAttention(Attention),
    WritePages(Pages),
    /// Its operands are contiguous. Where nothing reads the gates, there is room for those of one step alone.
    Recurrent(Cell),
    RecurrentGrad(Cell),
}

impl Routine {
    pub fn can_fail(&self) -> bool {
        let checks_rows = matches!(self, Self::GatherRows { .. } | Self::ScatterRows { .. });
        checks_rows
            || matches!(self, Self::Numerical(op) if !op.is_fft())
            || matches!(
                self,
                Self::Gather { .. }
                    | Self::Scatter { .. }
                    | Self::Host { .. }
                    | Self::RequireFinite
                    | Self::Check { .. }
                    | Self::ForLoop { .. }
            )
    }

    /// Whether it takes long enough, and touches enough memory, that nothing stays in cache across it.
    pub fn is_heavy(&self) -> bool {
        let is_recurrent = matches!(self, Self::Recurrent(_) | Self::RecurrentGrad(_));
        is_recurrent
            || matches!(
                self,
                Self::Matmul(_)
                    | Self::GeluMatmul
                    | Self::GeluMatmulGrad
                    | Self::RoutedLinear { .. }
                    | Self::RoutedWeightGrad
                    | Self::ForLoop { .. }
                    | Self::Convolution(..)
                    | Self::Attention(_)
                    | Self::AttentionGrad(_)
                    | Self::PagedAttention(_)
                    | Self::Numerical(_)
            )
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub routine: Routine,
    pub inputs: Vec<Access>,
    pub outputs: Vec<Access>,
    pub origin: Origin,
}

impl Call {
    /// Its inputs as they lie in memory.
    pub fn stored_inputs(&self) -> impl Iterator<Item = Access> {
        self.inputs.iter().enumerate().map(|(at, input)| match self.routine {
            Routine::Matmul(Some(encoding)) | Routine::RoutedLinear { encoding: Some(encoding), .. }
                if at == 1 =>
            {
                input.blocks(encoding)
            }
            _ => input.clone(),
        })
    }

    /// If it can have an epilogue: the length of the rows in which it completes its result.
    pub fn epilogue_cols(&self) -> Option<usize> {
        /// Along fewer channels than this, a loop of its own is faster.
        const FEWEST_CHANNELS: usize = 8;
        let result = &self.outputs[0].layout;
        match self.routine {
            Routine::Matmul(_) => Some(result.innermost().0),
            Routine::Convolution(ConvPass::Forward | ConvPass::InputGrad, _) => result
                .as_pixels()
                .map(|pixels| pixels.shape[1])
                .filter(|&channels| channels >= FEWEST_CHANNELS),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a plan has few, and is made once")]
pub(crate) enum Kernel {
    /// Loops that may take turns on a few of their `rows` at a time: each needs only the same row of the others.
    Loops { rows: usize, loops: Vec<Loop> },
    /// An epilogue runs on each tile of a product or a convolution as soon as that is complete.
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

    pub fn origin(&self) -> Origin {
        self.call().map_or_else(|| self.loops()[0].origin, |call| call.origin)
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
    /// In the body of a `ForLoop`, the slots of the inputs that change from step to step.
    pub varying: Range<usize>,
}

impl Plan {
    /// The slot of a buffer that is an input, unless a result may overwrite it or it varies.
    pub fn unchanged_input(&self, buffer: &Buffer) -> Option<usize> {
        let Home::Input(slot) = buffer.home else { return None };
        let is_donor = self.results.iter().any(|result| result.donor == Some(slot));
        (!is_donor && !self.varying.contains(&slot)).then_some(slot)
    }
}
