//! Convolution and pooling as nodes, and their definitions, which write the windows out.

use smallvec::smallvec;

use super::Node;
use super::composite::Results;
use crate::ir::{Composite, ConvPass, Convolution, DType, Dims, Op, Pool, ProductTypes, Reduction, Slidings};
use crate::ir::{View, count, inverse_permutation, winners};

/// A depthwise layer with up to this many filters for each channel copies its channels, and then has one for each.
/// Products with so few columns would leave most of a vector empty.
const MAX_COPIES: usize = 8;

/// From `[batch, channels, windows.., kernel..]`, as unfolding leaves it, to `[batch, channels, kernel.., windows..]`.
fn kernel_first(slidings: &Slidings) -> Dims {
    let rank = 2 + slidings.0.len();
    (0..2).chain(rank..rank + slidings.0.len()).chain(2..rank).collect()
}

/// `1 << tap` for each of `taps`, along the third of four axes.
fn tap_bits(taps: usize) -> Node {
    let [tap, lower] = [&[taps, 1][..], &[taps]].map(|shape| Node::iota(shape, DType::U32));
    Node::constant(2.0, &[], DType::U32).only_where(&lower.lt(tap), 1.0).reduce(Reduction::Prod, &[1])
}

impl Node {
    /// One pass of a convolution, with this node as its first operand.
    #[track_caller]
    pub fn convolution(&self, other: &Self, pass: ConvPass, geometry: &Convolution) -> Self {
        let types = ProductTypes::of(self.dtype());
        if self.len() == 0 || other.len() == 0 {
            return self.define_convolution(other, pass, geometry, types);
        }
        let [outputs, inputs] = [other.shape()[0] / geometry.groups, other.shape()[1]];
        if pass == ConvPass::Forward
            && geometry.groups > 1
            && inputs == 1
            && (2..=MAX_COPIES).contains(&outputs)
        {
            let copies = self.unsqueeze(2);
            let copies = copies.expand(&copies.resized(2, outputs)).regroup(1..3, &[other.shape()[0]]);
            return copies.convolution(
                other,
                pass,
                &Convolution { groups: other.shape()[0], ..geometry.clone() },
            );
        }
        Self::new(Op::Composite(Composite::Convolution(pass, geometry.clone(), types)), &[self, other])
    }

    /// These images with exactly one axis before their channels, and the sizes that it stands for.
    pub fn as_one_batch(&self, slidings: &Slidings) -> (Self, &[usize]) {
        let batch = &self.shape()[..self.rank() - slidings.0.len() - 1];
        (self.regroup(0..batch.len(), &[count(batch)]), batch)
    }

    /// Along the last axes.
    pub fn pool(&self, pool: Pool, slidings: &Slidings) -> Self {
        if self.rank() == slidings.0.len() {
            return self.unsqueeze(0).pool(pool, slidings).squeeze(&[0]);
        }
        let pooled = |x: &Self| {
            if x.len() == 0 {
                return x.pooled_windows(pool, slidings);
            }
            let node = x.then(Op::Composite(Composite::Pool(pool, slidings.clone())));
            if pool == Pool::Max { node.output(0) } else { node }
        };
        let (images, batch) = self.as_one_batch(slidings);
        images.in_wide_type(pooled).regroup(0..1, batch)
    }

    /// `[batch, channels, positions..]` to `[batch, channels, kernel.., windows..]`: a view, once padded.
    fn windows(&self, slidings: &Slidings, padding: f64) -> Self {
        let padding = Self::constant(padding, &[], self.dtype());
        let axes = || (2..).zip(slidings.0.iter());
        let padded = axes().fold(self.clone(), |x, (axis, along)| {
            x.pad(axis, along.padding, along.padding_after(), &padding)
        });
        let unfolded = axes().fold(padded, |x, (axis, along)| {
            x.unfold(axis, along.windows, along.kernel, along.stride, along.dilation)
        });
        unfolded.permute(&kernel_first(slidings))
    }

    /// The same with one axis for the taps and one for the windows.
    fn patches(&self, slidings: &Slidings, padding: f64) -> Self {
        let windows = self.windows(slidings, padding);
        windows.regroup(2..windows.rank(), &[slidings.taps(), count(&slidings.output_shape(1, 1))])
    }

    /// The adjoint of `patches`: adds each element to the position that it would be read from.
    fn folded(&self, slidings: &Slidings) -> Self {
        let sizes = [&slidings.weight_shape(1, 1)[2..], &slidings.output_shape(1, 1)[2..]].concat();
        let mut x = self.regroup(2..4, &sizes).permute(&inverse_permutation(&kernel_first(slidings)));
        for (at, along) in slidings.0.iter().enumerate().rev() {
            let axis = 2 + at;
            let mut padded = x.resized(axis, along.padding + along.size + along.padding_after());
            padded.pop();
            x = x.view_adjoint(
                View::Unfold { axis, step: along.stride, dilation: along.dilation },
                &padded,
                None,
            );
            x = x.view(View::Narrow { axis, start: along.padding }, &x.resized(axis, along.size), None);
        }
        x
    }

    /// As one matrix product for each group and image.
    pub(super) fn define_convolution(
        &self,
        other: &Self,
        pass: ConvPass,
        geometry: &Convolution,
        types: ProductTypes,
    ) -> Self {
        let &Convolution { ref slidings, groups } = geometry;
        let batch = self.shape()[0];
        let windows = count(&slidings.output_shape(1, 1));
        let taps = slidings.taps();
        let patches = |x: &Self| {
            x.patches(slidings, 0.0).reshape(&[batch, groups, x.shape()[1] / groups * taps, windows])
        };
        let filters = |w: &Self| w.reshape(&[groups, w.shape()[0] / groups, w.shape()[1] * taps]);
        let outputs = |y: &Self| y.reshape(&[batch, groups, y.shape()[1] / groups, windows]);
        let sums = types.unrounded();
        let result = match pass {
            ConvPass::Forward => filters(other)
                .matmul_as(&patches(self), sums)
                .reshape(&slidings.output_shape(batch, other.shape()[0])),
            ConvPass::InputGrad => {
                let d_patches = filters(other).t().matmul_as(&outputs(self), sums);
                d_patches.reshape(&[batch, other.shape()[1] * groups, taps, windows]).folded(slidings)
            }
            ConvPass::WeightGrad => {
                let by_image = outputs(other).matmul_as(&patches(self).t(), sums);
                by_image.sum(&[0]).reshape(&slidings.weight_shape(other.shape()[1], self.shape()[1] / groups))
            }
        };
        result.cast(types.result)
    }

    fn pooled(&self, pool: Pool, axes: &[usize]) -> Self {
        if pool == Pool::Max { self.reduce(Reduction::Max, axes) } else { self.mean(axes) }
    }

    fn pooled_windows(&self, pool: Pool, slidings: &Slidings) -> Self {
        let kernel: Dims = (2..self.rank()).collect();
        let padding = if pool == Pool::Max { f64::NEG_INFINITY } else { 0.0 };
        self.windows(slidings, padding).pooled(pool, &kernel).squeeze(&kernel)
    }

    pub(super) fn define_pool(&self, pool: Pool, slidings: &Slidings) -> Results {
        let result = self.pooled_windows(pool, slidings);
        if pool == Pool::Average || slidings.taps() > winners::MAX_TAPS {
            return smallvec![result];
        }
        let patches = self.patches(slidings, f64::NEG_INFINITY);
        let is_inside = Self::constant(1.0, &slidings.input_shape(1, 1), DType::Bool).patches(slidings, 0.0);
        let wins = patches.attains(&result.reshape(&patches.resized(2, 1))).min(is_inside);
        let winners = tap_bits(slidings.taps()).add(f64::from(winners::ONE)).only_where(&wins, 0.0).sum(&[2]);
        let winners = winners.reshape(result.shape());
        smallvec![result, winners]
    }

    /// This node is the gradient of the pool's result. A max pool has `winners`.
    pub(super) fn define_pool_gradient(&self, winners: Option<&Self>, slidings: &Slidings) -> Self {
        let taps = slidings.taps();
        let by_window = |x: &Self| x.regroup(2..x.rank(), &[1, count(&x.shape()[2..])]);
        let dy = by_window(self);
        let d_patches = match winners.map(by_window) {
            None => dy.div(taps as f64).expand(&dy.resized(2, taps)),
            Some(winners) => {
                let ties = winners.div(f64::from(winners::ONE)).cast(dy.dtype());
                let from_tap = winners.div(tap_bits(taps));
                let wins = from_tap.ne(from_tap.div(2.0).mul(2.0));
                dy.div(ties).only_where(&wins, 0.0)
            }
        };
        d_patches.folded(slidings)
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
