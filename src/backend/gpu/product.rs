//! Matrix products in the terms of the vendors' libraries. Each `of` takes the layouts of the left operand, the
//! right one and the result, and gives `None` if they cannot be put that way.

#![cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "only drivers read these, and only CUDA's reads all")
)]

use super::Address;
use crate::error::Result;
use crate::ir::{DType, Layout, count};

pub(super) enum Product {
    /// Its operands are `a`, `b`, the result, the residual and the bias. The result stands in for what is absent.
    Gemm(Gemm),
    /// Its operands are the images, the filters and the result.
    Convolution(Convolution),
    /// Its operands are the left one, the right one and the result.
    Contraction(Contraction),
}

/// A product that a library is ready to compute.
pub(super) trait Prepared: Send {
    fn library(&self) -> &'static str;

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
        let (batch, &[rows, cols]) =
            result.shape.split_last_chunk().filter(|_| right.rank() == result.rank())?;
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
        })
    }
}

/// An f32 convolution of images that are padded already. Pairs are for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Convolution {
    /// Images, channels, height and width.
    pub sizes: [i32; 4],
    pub strides: [i32; 4],
    pub filters: i32,
    pub groups: i32,
    pub kernel: [i32; 2],
    pub step: [i32; 2],
    pub dilation: [i32; 2],
    pub windows: [i32; 2],
}

impl Convolution {
    /// The right operand is `[.., channels, kernel.., windows..]`, and the left one holds the filters without gaps.
    pub fn of([left, right, result]: [&Layout; 3]) -> Option<Self> {
        let (batch, &[outputs, cols]) =
            result.shape.split_last_chunk().filter(|_| right.rank() > result.rank())?;
        let depth = left.innermost().0;
        let groups = batch.last().copied().filter(|_| left.strides[batch.len() - 1] != 0).unwrap_or(1);
        let images = count(batch) / groups;
        let filters = Layout::dense(&[groups * outputs * depth]).expand(&[images, groups * outputs * depth]);
        if !left.coalesced().axes().eq(filters.coalesced().axes()) {
            return None;
        }
        let axes: Vec<(usize, isize)> = right.axes().collect();
        let (outer, along) = match axes[..] {
            [ref outer @ .., kernel, windows] if windows.0 == cols => {
                (outer, [[(1, 0); 2], [kernel, windows]])
            }
            [ref outer @ .., high, wide, down, across] if down.0 * across.0 == cols => {
                (outer, [[high, down], [wide, across]])
            }
            _ => return None,
        };
        let taps = along[0][0].0 * along[1][0].0;
        let channels = depth.is_multiple_of(taps).then_some(depth / taps * groups)?;
        let (shape, strides) = outer.iter().copied().unzip();
        let (starts, planes) = Layout { shape, strides, offset: 0 }.split_rows(channels)?;
        let [plane, image] =
            [planes, starts].map(|part| Some(part.coalesced()).filter(|part| part.rank() <= 1));

        // An axis of one element moves nothing, so it has no say in the distance between rows.
        let moves = |(size, stride): (usize, isize)| {
            if size == 1 { Some(0) } else { usize::try_from(stride).ok().filter(|&s| s > 0) }
        };
        let [[down_kernel, down], [across_kernel, across]] = along.map(|pair| pair.map(moves));
        let moved = [[down_kernel?, down?], [across_kernel?, across?]];
        let span = |axis: usize| (0..2).map(|at| (along[axis][at].0 - 1) * moved[axis][at]).sum::<usize>();
        let width = span(1) + 1;
        let pitch =
            Some(greatest_divisor(moved[0][0], moved[0][1])).filter(|&pitch| pitch > 0).unwrap_or(width);
        let height = span(0) / pitch + 1;
        let at_least = |axis: (usize, isize), least: usize| {
            moves(axis)
                .map(|stride| if stride == 0 { least } else { stride })
                .filter(|&stride| stride >= least)
        };
        let plane = at_least(plane?.innermost(), height * pitch).filter(|_| pitch >= width)?;
        let image = at_least(image?.innermost(), channels * plane)?;

        i32::try_from((images * image).max(result.len()).max(groups * outputs * depth)).ok()?;
        let steps = |at: usize| [moved[0][at] / pitch, moved[1][at]].map(|step| step.max(1) as i32);
        Some(Self {
            sizes: [images, channels, height, width].map(|size| size as i32),
            strides: [image, plane, pitch, 1].map(|stride| stride as i32),
            filters: (groups * outputs) as i32,
            groups: groups as i32,
            kernel: along.map(|[kernel, _]| kernel.0 as i32),
            windows: along.map(|[_, windows]| windows.0 as i32),
            dilation: steps(0),
            step: steps(1),
        })
    }
}

fn greatest_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_divisor(b, a % b) }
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
        let rank = Some(result.rank()).filter(|&rank| rank == right.rank())?;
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
