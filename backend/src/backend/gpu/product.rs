//! Matrix products in the terms of the vendors' libraries. Each `of` takes the layouts of the left operand, the
//! right one and the result, and gives `None` if they cannot be put that way.

#![cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "only drivers read these, and only CUDA's reads all")
)]

use std::collections::BTreeMap;

use super::Address;
use crate::error::Result;
use crate::ir::{self, ConvPass, DType, Layout, Sliding, count};

pub(super) enum Product {
    /// Its operands are `a`, `b`, the result, the residual or GELU's input, and the bias. The result stands in for what is absent.
    Gemm(Gemm),
    /// Its operands are the input, the filters and the output, whichever of those it computes. They are packed and aligned.
    Convolution(Convolution),
    /// Its operands are the left one, the right one and the result.
    Contraction(Contraction),
}

impl Product {
    /// For messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Gemm(_) => "matrix products",
            Self::Convolution(_) => "convolutions",
            Self::Contraction(_) => "strided products",
        }
    }

    pub fn operations(&self) -> f64 {
        let sizes: Vec<i64> = match self {
            Self::Gemm(gemm) => [gemm.m, gemm.n, gemm.k, gemm.batches].map(i64::from).into(),
            Self::Convolution(of) => {
                let channels = [of.sizes[0], of.sizes[1] / of.groups, of.filters];
                channels.into_iter().chain(of.kernel).chain(of.windows).map(i64::from).collect()
            }
            Self::Contraction(Contraction { tensors, .. }) => {
                let all = tensors.iter().flat_map(|tensor| tensor.modes.iter().zip(&tensor.sizes));
                BTreeMap::from_iter(all).into_values().copied().collect()
            }
        };
        sizes.into_iter().fold(2.0, |product, size| product * size as f64)
    }
}

/// A product that a library is ready to compute.
pub(super) trait Prepared: Send {
    fn library(&self) -> &'static str;

    /// If it takes memory of its own from each run, as a last operand.
    fn workspace_bytes(&self) -> Option<usize> {
        None
    }

    /// Queues it.
    ///
    /// # Safety
    /// The driver is entered, and the operands lie in its memory with the layouts that the product was made of.
    unsafe fn run(&mut self, operands: &[Address]) -> Result<()>;
}

/// How a column-major operand is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub transposed: bool,
    pub leading: i32,
    pub batch_stride: i64,
}

/// `[m, k] x [k, n]` in column-major order. The memory of a row-major matrix holds its transpose in that order, and
/// the transpose of a product is the product of the transposes the other way round. So `a` is our right operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemm {
    pub input: DType,
    pub output: DType,
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub batches: i32,
    pub a: Stored,
    pub b: Stored,
    /// Whether to add a vector of `m` to each column.
    pub bias: bool,
    /// Whether to add a matrix like the result.
    pub residual: bool,
    /// It comes after the bias, and with no residual. All operands are then of bf16, with columns of aligned vectors.
    pub gelu: Option<Gelu>,
}

/// What a product does with GELU's tanh form. GELU's input is a matrix like the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gelu {
    Apply,
    ApplyAndKeepInput,
    /// It multiplies by the derivative at the input, and has no bias.
    Gradient,
}

impl Stored {
    fn of(layout: &Layout) -> Option<Self> {
        let &[rows, cols] = layout.shape.last_chunk()?;
        let &[row_stride, col_stride] = layout.strides.last_chunk()?;
        // The stride of an axis of one element is ours to choose.
        let leading = |lines: usize, stride: isize, len: usize, step: isize| {
            let leading = if lines == 1 { len as isize } else { stride };
            ((len == 1 || step == 1) && leading >= len as isize).then(|| i32::try_from(leading).ok())?
        };
        let by_rows = leading(rows, row_stride, cols, col_stride);
        let starts = layout.leading(layout.rank() - 2).coalesced();
        (starts.rank() <= 1 && starts.innermost().1 >= 0).then_some(Self {
            transposed: by_rows.is_none(),
            leading: by_rows.or_else(|| leading(cols, col_stride, rows, row_stride))?,
            batch_stride: starts.innermost().1 as i64,
        })
    }
}

impl Gemm {
    pub fn of([left, right, result]: [&Layout; 3], input: DType, output: DType) -> Option<Self> {
        let (batch, &[rows, cols]) = result.shape.split_last_chunk()?;
        let [m, n, k, batches] =
            [cols, rows, left.innermost().0, count(batch)].map(|size| size.try_into().ok());
        let a = Stored::of(right)?;
        let b = Stored::of(left)?;
        Some(Self {
            input,
            output,
            m: m?,
            n: n?,
            k: k?,
            batches: batches?,
            a,
            b,
            bias: false,
            residual: false,
            gelu: None,
        })
    }
}

/// A pass of a convolution in f32 or bf16, with the channels last. Pairs are for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Convolution {
    pub pass: ConvPass,
    pub dtype: DType,
    /// Images, channels, height and width.
    pub sizes: [i32; 4],
    pub filters: i32,
    pub groups: i32,
    pub kernel: [i32; 2],
    pub step: [i32; 2],
    pub padding: [i32; 2],
    pub dilation: [i32; 2],
    pub windows: [i32; 2],
}

impl Convolution {
    /// It takes the input, the filters and the output.
    pub fn of(
        [images, filters, result]: [&Layout; 3],
        pass: ConvPass,
        dtype: DType,
        geometry: &ir::Convolution,
    ) -> Option<Self> {
        let flat = Sliding { size: 1, kernel: 1, stride: 1, padding: 0, dilation: 1, windows: 1 };
        let axes = match geometry.slidings.0[..] {
            [across] => [flat, across],
            [down, across] => [down, across],
            _ => return None,
        };
        let pair = |field: fn(Sliding) -> usize| {
            Some([field(axes[0]).try_into().ok()?, field(axes[1]).try_into().ok()?])
        };
        // The library works the windows out itself, with equal padding on both sides.
        let has_equal_padding = |along: &Sliding| {
            let room = (along.size + 2 * along.padding).checked_sub(along.dilation * (along.kernel - 1) + 1);
            room.is_some_and(|room| room / along.stride + 1 == along.windows)
        };
        let fits = [images, filters, result].iter().all(|layout| i32::try_from(layout.len()).is_ok());
        let [height, width] =
            pair(|along| along.size).filter(|_| fits && axes.iter().all(has_equal_padding))?;
        Some(Self {
            pass,
            dtype,
            sizes: [images.shape[0] as i32, images.shape[1] as i32, height, width],
            filters: filters.shape[0] as i32,
            groups: geometry.groups as i32,
            kernel: pair(|along| along.kernel)?,
            step: pair(|along| along.stride)?,
            padding: pair(|along| along.padding)?,
            dilation: pair(|along| along.dilation)?,
            windows: pair(|along| along.windows)?,
        })
    }
}

/// The axes of one tensor of a contraction. Those that have the same mode in two tensors go together.
#[derive(Default)]
pub(super) struct Modes {
    pub modes: Vec<i32>,
    pub sizes: Vec<i64>,
    pub strides: Vec<i64>,
}

/// A product whose batch or whose strides are more than a BLAS can follow.
pub(super) struct Contraction {
    pub dtype: DType,
    pub tensors: [Modes; 3],
}

impl Contraction {
    /// Whether no tensor has gaps, and no axis of the batch is in both operands.
    #[cfg_attr(not(feature = "hip"), allow(dead_code, reason = "only hipTensor needs that"))]
    pub fn is_simple(&self) -> bool {
        let is_dense = |Modes { sizes, strides, .. }: &Modes| {
            (0..sizes.len()).all(|axis| strides[axis] == sizes[..axis].iter().product::<i64>())
        };
        let is_in_all = |mode: &i32| self.tensors.iter().all(|tensor| tensor.modes.contains(mode));
        self.tensors.iter().all(is_dense) && !self.tensors[0].modes.iter().any(is_in_all)
    }

    pub fn of([left, right, result]: [&Layout; 3], dtype: DType) -> Option<Self> {
        let rank = result.rank();
        let [row, col, depth] = [rank - 2, rank - 1, rank];
        let modes = |layout: &Layout, last: [usize; 2]| {
            let mut tensor = Modes::default();
            let mut axes: Vec<_> = (0..rank - 2).chain(last).zip(layout.axes()).collect();
            axes.sort_by_key(|&(_, (_, stride))| stride);
            for (mode, (size, stride)) in axes {
                match stride {
                    _ if size == 1 => continue,
                    // An operand that is the same along an axis of the batch simply lacks it.
                    0 if mode < row && left.strides[mode] + right.strides[mode] > 0 => continue,
                    ..=0 => return None,
                    _ => {}
                }
                tensor.modes.push(mode as i32);
                tensor.sizes.push(size as i64);
                tensor.strides.push(stride as i64);
            }
            Some(tensor).filter(|tensor| !tensor.modes.is_empty())
        };
        Some(Self {
            dtype,
            tensors: [modes(left, [row, depth])?, modes(right, [depth, col])?, modes(result, [row, col])?],
        })
    }
}
