//! Convolution and pooling, as sliding windows over the last axes.

use super::Node;
use crate::ir::{Dims, Reduction, count};

/// How a window moves along one axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    /// The number of its positions.
    pub windows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pool {
    Max,
    Average,
}

impl Node {
    /// `[.., positions..]` to `[.., kernel.., windows..]`: a view, once padded.
    fn windows(&self, slidings: &[Sliding], padding: f64) -> Self {
        let first = self.rank() - slidings.len();
        let rank = self.rank();
        let padding = Self::constant(padding, &[], self.dtype());
        let axes = || (first..).zip(slidings);
        let padded =
            axes().fold(self.clone(), |x, (axis, along)| x.pad(axis, along.padding, along.padding, &padding));
        let unfolded = axes().fold(padded, |x, (axis, along)| {
            x.unfold(axis, along.windows, along.kernel, along.stride, along.dilation)
        });
        unfolded.permute(&(0..first).chain(rank..unfolded.rank()).chain(first..rank).collect::<Dims>())
    }

    /// `[.., in, positions..]` with `[out, in / groups, kernel..]`, as one matrix product a group and image.
    #[track_caller]
    pub fn convolve(&self, weight: &Self, slidings: &[Sliding], groups: usize) -> Self {
        let batch = &self.shape()[..self.rank() - slidings.len() - 1];
        let outputs = weight.shape()[0];
        let depth = count(&weight.shape()[1..]);
        let windows: Dims = slidings.iter().map(|along| along.windows).collect();
        let patches = self.windows(slidings, 0.0).reshape(&[count(batch), groups, depth, count(&windows)]);
        let product = weight.reshape(&[groups, outputs / groups, depth]).matmul(&patches);
        product.reshape(&[batch, &[outputs], &windows].concat())
    }

    fn pooled(&self, pool: Pool, axes: &[usize]) -> Self {
        if pool == Pool::Max { self.reduce(Reduction::Max, axes) } else { self.mean(axes) }
    }

    /// An average counts the padding, as zeros.
    pub fn pool(&self, pool: Pool, slidings: &[Sliding]) -> Self {
        let kernel: Dims = (self.rank() - slidings.len()..self.rank()).collect();
        self.windows(slidings, if pool == Pool::Max { f64::NEG_INFINITY } else { 0.0 })
            .pooled(pool, &kernel)
            .squeeze(&kernel)
    }

    /// Pools the last axes to `sizes`. Of `n` elements, window `i` of `m` takes `floor(i n / m)..ceil((i + 1) n / m)`.
    pub fn pool_to(&self, pool: Pool, sizes: &[usize]) -> Self {
        let along = |x: Self, (axis, &windows): (usize, &usize)| {
            let size = x.shape()[axis];
            if size.is_multiple_of(windows) {
                return x
                    .regroup(axis..axis + 1, &[windows, size / windows])
                    .pooled(pool, &[axis + 1])
                    .squeeze(&[axis + 1]);
            }
            let window = |i: usize| {
                let start = i * size / windows;
                let end = ((i + 1) * size).div_ceil(windows);
                x.narrow(axis, start, end - start).pooled(pool, &[axis])
            };
            let pooled: Vec<Self> = (0..windows).map(window).collect();
            Self::concat(&pooled.iter().collect::<Vec<_>>(), axis)
        };
        self.in_wide_type(|x| (x.rank() - sizes.len()..x.rank()).zip(sizes).rev().fold(x.clone(), along))
    }
}
