//! Ops that move elements without changing them.

use super::Node;
use crate::ir::{Arg, Composite, DType, Dims, Op, Reduction, Site, View, count};

impl Node {
    pub fn view(&self, view: View, shape: &[usize], arg: Option<Arg>) -> Self {
        Self::stated(Op::View(view), &[self], shape, self.dtype(), arg)
    }

    /// Zeros of `shape`, with each element added where `view` of those would read it.
    pub fn view_adjoint(&self, view: View, shape: &[usize], arg: Option<Arg>) -> Self {
        Self::stated(Op::ViewAdjoint(view), &[self], shape, self.dtype(), arg)
    }

    /// This node's shape with `size` at `axis`.
    pub fn resized(&self, axis: usize, size: usize) -> Dims {
        let mut shape = Dims::from_slice(self.shape());
        shape[axis] = size;
        shape
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        if self.shape() == shape { self.clone() } else { self.view(View::Reshape, shape, None) }
    }

    pub fn expand(&self, shape: &[usize]) -> Self {
        if self.shape() == shape { self.clone() } else { self.view(View::Expand, shape, None) }
    }

    /// Axis `i` of the result is axis `order[i]` of this node.
    pub fn permute(&self, order: &[usize]) -> Self {
        if order.is_sorted() {
            return self.clone();
        }
        let shape: Dims = order.iter().map(|&axis| self.shape()[axis]).collect();
        let order =
            order.iter().map(|&axis| u8::try_from(axis).expect("a permuted tensor has at most 256 axes"));
        self.view(View::Permute(order.collect()), &shape, None)
    }

    pub fn transpose(&self, a: usize, b: usize) -> Self {
        let mut order = self.all_axes();
        order.swap(a, b);
        self.permute(&order)
    }

    /// Swaps the last two axes.
    pub fn t(&self) -> Self {
        self.transpose(self.rank() - 2, self.rank() - 1)
    }

    /// Replaces `axes` by others with as many elements.
    pub fn regroup(&self, axes: std::ops::Range<usize>, sizes: &[usize]) -> Self {
        let before = &self.shape()[..axes.start];
        let after = &self.shape()[axes.end..];
        self.reshape(&before.iter().chain(sizes).chain(after).copied().collect::<Dims>())
    }

    /// As a matrix: all axes but the last become one.
    pub fn as_rows(&self) -> Self {
        let last = self.rank() - 1;
        self.reshape(&[count(&self.shape()[..last]), self.shape()[last]])
    }

    pub fn unsqueeze(&self, axis: usize) -> Self {
        self.regroup(axis..axis, &[1])
    }

    /// Drops `axes`, which have size 1.
    pub fn squeeze(&self, axes: &[usize]) -> Self {
        self.reshape(
            &(0..self.rank())
                .filter(|axis| !axes.contains(axis))
                .map(|axis| self.shape()[axis])
                .collect::<Dims>(),
        )
    }

    pub fn slice(&self, axis: usize, start: usize, step: isize, len: usize) -> Self {
        let size = self.shape()[axis] as i128;
        let last = start as i128 + (len as i128 - 1) * step as i128;
        assert!(len == 0 || ((start as i128) < size && (0..size).contains(&last)));
        let step = if len > 1 { step } else { 1 };
        self.view(View::Slice { axis, step }, &self.resized(axis, len), Some(Arg::Bits(start as u64)))
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        if len == self.shape()[axis] { self.clone() } else { self.slice(axis, start, 1, len) }
    }

    /// As `narrow`, with a start that is part of the plan's key, as in a definition it must be.
    pub fn fixed_narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        self.view(View::Narrow { axis, start }, &self.resized(axis, len), None)
    }

    pub fn flip(&self, axis: usize) -> Self {
        self.slice(axis, self.shape()[axis].saturating_sub(1), -1, self.shape()[axis])
    }

    /// `times` copies along `axis`: of the whole, or if `is_interleaved` of each element in turn.
    pub fn repeat(&self, axis: usize, times: usize, is_interleaved: bool) -> Self {
        let copies = axis + usize::from(is_interleaved);
        let once = self.unsqueeze(copies);
        once.expand(&once.resized(copies, times))
            .regroup(axis..axis + 2, &[self.shape()[axis].saturating_mul(times)])
    }

    /// `windows` windows of `size` along `axis`. A new last axis runs through each.
    pub fn unfold(&self, axis: usize, windows: usize, size: usize, step: usize, dilation: usize) -> Self {
        let mut shape = self.resized(axis, windows);
        shape.push(size);
        self.view(View::Unfold { axis, step, dilation }, &shape, None)
    }

    #[track_caller]
    pub fn concat(pieces: &[&Self], axis: usize) -> Self {
        Self::new(Op::Concat { axis }, pieces)
    }

    /// With `values` in place of its own elements along `axis`, from `start` on. Where nothing else holds this node,
    /// evaluation writes just those.
    #[track_caller]
    pub fn overwrite(&self, axis: usize, start: usize, values: &Self) -> Self {
        assert!(start.checked_add(values.shape()[axis]).is_some_and(|end| end <= self.shape()[axis]));
        Self::with_argument(Op::Overwrite { axis }, &[self, values], Arg::Bits(start as u64))
    }

    /// The same values in memory of their own. A view would hold on to all that it is a view of.
    pub fn copied(&self) -> Self {
        self.mul(self.number(1.0)).kept_once_computed()
    }

    /// `value` has no axes.
    pub fn pad(&self, axis: usize, before: usize, after: usize, value: &Self) -> Self {
        if before == 0 && after == 0 {
            return self.clone();
        }
        Self::concat(
            &[&value.expand(&self.resized(axis, before)), self, &value.expand(&self.resized(axis, after))],
            axis,
        )
    }

    /// `index` has this node's shape on every other axis.
    #[track_caller]
    pub fn gather(&self, axis: usize, index: &Self, site: Site) -> Self {
        Self::with_argument(Op::Gather { axis }, &[self, index], Arg::Site(site))
    }

    /// `index` and `values` have one shape, which is this node's on every other axis.
    #[track_caller]
    pub fn scatter(
        &self,
        axis: usize,
        index: &Self,
        values: &Self,
        reduce: Option<Reduction>,
        site: Site,
    ) -> Self {
        self.updated(Op::Scatter { axis, reduce }, index, values, reduce.is_some(), site)
    }

    /// Replaces the first axis by the axes of `index`.
    #[track_caller]
    pub fn gather_rows(&self, index: &Self, site: Site) -> Self {
        let inputs = [&self.as_table(1), &index.reshape(&[index.len()])];
        let rows = Self::with_argument(Op::Composite(Composite::GatherRows), &inputs, Arg::Site(site));
        rows.reshape(&[index.shape(), &self.shape()[1..]].concat())
    }

    /// The elements at the positions `index`, a vector, along `axis`.
    #[track_caller]
    pub fn index_select(&self, axis: usize, index: &Self, site: Site) -> Self {
        self.transpose(0, axis).gather_rows(index, site).transpose(0, axis)
    }

    /// `rows` have the shape that `gather_rows` gives.
    #[track_caller]
    pub fn scatter_rows(&self, index: &Self, rows: &Self, add: bool, site: Site) -> Self {
        let op = Op::Composite(Composite::ScatterRows { add });
        let rows = rows.as_table(index.rank());
        self.as_table(1).updated(op, &index.reshape(&[index.len()]), &rows, add, site).reshape(self.shape())
    }

    /// As a matrix, whose rows are numbered by the first `leading` axes.
    fn as_table(&self, leading: usize) -> Self {
        let (rows, cols) = self.shape().split_at(leading);
        self.reshape(&[count(rows), count(cols)])
    }

    /// A scatter, whose sums are taken in the wide type.
    #[track_caller]
    fn updated(&self, op: Op, index: &Self, values: &Self, add: bool, site: Site) -> Self {
        let dtype = if add { self.dtype().wide() } else { self.dtype() };
        Self::with_argument(op, &[&self.cast(dtype), index, &values.cast(dtype)], Arg::Site(site))
            .cast(self.dtype())
    }

    /// These indices as u32. Evaluating them is an error unless all are below `bound`.
    pub fn checked_below(&self, bound: usize, site: Site) -> Self {
        Self::iota(&[bound], DType::U32).gather_rows(self, site)
    }
}
