//! Chooses the order in which a value's axes lie in memory.
//!
//! Values are row-major, apart from the images of a target with `channels_last`. Whatever is computed from those
//! takes on their order, through reshapes too, so a whole run of layers moves nothing into another layout.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::{Lowering, Operand, without_broadcast};
use crate::compile::value::Kind;
use crate::ir::plan::Access;
use crate::ir::{DType, Dims, Elementwise, Layout, View, count, inverse_permutation};

/// The deepest expression that is built again in another order.
const MAX_REBUILT_DEPTH: usize = 32;
/// From this many repetitions on, positions are written out.
const REPEATS: usize = 64;
/// A loop is slow along rows shorter than this.
const SHORT_ROW: usize = 64;

/// The axes from the outermost in memory to the innermost.
pub(super) fn memory_order(layout: &Layout) -> Dims {
    order_by_strides(&layout.axes().map(|(size, stride)| (size > 1).then_some(stride)).collect::<Vec<_>>())
}

/// Axes without a stride stay where they are.
fn order_by_strides(strides: &[Option<isize>]) -> Dims {
    let mut order: Dims = (0..strides.len()).collect();
    let places: Dims = order.iter().copied().filter(|&axis| strides[axis].is_some()).collect();
    let mut sorted = places.clone();
    sorted.sort_by_key(|&axis| Reverse(strides[axis].map(isize::unsigned_abs)));
    places.into_iter().zip(sorted).for_each(|(place, axis)| order[place] = axis);
    order
}

/// A layout of `shape` without gaps, whose axes lie in `order`.
pub(super) fn dense_in_order(shape: &[usize], order: &[usize]) -> Layout {
    Layout::dense(&order.iter().map(|&axis| shape[axis]).collect::<Dims>())
        .permuted(&inverse_permutation(order))
}

/// All the axes of `parts`, one after another.
pub(super) fn joined<'a>(parts: impl IntoIterator<Item = &'a Layout>, offset: isize) -> Layout {
    Layout::from_axes(parts.into_iter().flat_map(Layout::axes), offset)
}

impl Lowering {
    /// Whether it is of a value in the compiler's order, or lies like one, as an image from an earlier plan does.
    fn is_reordered(&self, access: &Access) -> bool {
        let layout = &access.layout;
        let has_channels_last = || {
            layout.rank() > 2
                && layout.shape[1] > 1
                && layout.strides[1] == 1
                && count(&layout.shape[2..]) > 1
        };
        self.target.channels_last
            && (self.reordered.contains(&access.buffer)
                || (has_channels_last() && !layout.is_broadcast() && !self.is_generated(access)))
    }

    /// The order that a value should have which is computed from `sources`, unless that is row-major.
    pub(super) fn order_after<'a>(&self, sources: impl IntoIterator<Item = &'a Access>) -> Option<Dims> {
        let leads = |source: &&Access| self.is_reordered(source) && !source.layout.is_broadcast();
        let order = memory_order(&sources.into_iter().find(leads)?.layout);
        (!order.is_sorted()).then_some(order)
    }

    /// A value that was computed with its axes in `order`, with them back in their places.
    pub(super) fn restored(&mut self, value: &Access, order: &[usize]) -> Access {
        self.reordered.insert(value.buffer);
        value.with_layout(value.layout.permuted(&inverse_permutation(order)))
    }

    /// `access` with its axes in `order`. An orderless map is built again in that order, so that it still fuses.
    pub(super) fn permuted(&mut self, access: &Access, order: &[usize]) -> Access {
        let permuted = access.with_layout(access.layout.permuted(order));
        let dtype = self.dtype(access);
        let is_orderless = self.orderless.contains_key(&access.buffer) && self.lowered.is_aligned(access);
        let (true, Kind::Map(op, sources)) = (is_orderless, &self.lowered.values[access.buffer].kind) else {
            return permuted;
        };
        let key = (permuted, dtype);
        if let Some(rebuilt) = self.copies.get(&key) {
            return rebuilt.clone();
        }
        let op = *op;
        let sources = sources.iter().map(|source| reshaped(source, &access.layout.shape));
        let Some(sources) = sources.collect::<Option<Vec<Access>>>() else { return key.0 };
        let sources = sources.iter().map(|source| self.permuted(source, order)).collect();
        let rebuilt = self.push(Kind::Map(op, sources), &key.0.layout.shape, dtype);
        self.copies.insert(key, rebuilt.clone());
        rebuilt
    }

    /// A reshape. Of reordered values it copies nothing even where an axis then has several strides.
    pub(super) fn reshape(&mut self, source: &Access, shape: &[usize]) -> Access {
        if let Some(view) = reshaped(source, shape) {
            return view;
        }
        match source.layout.split_into(shape).filter(|_| self.is_reordered(source)) {
            Some(parts) => {
                self.reordered.insert(source.buffer);
                source.with_layout(joined(&parts, source.layout.offset))
            }
            None => Access::dense(self.copy(source).buffer, shape),
        }
    }

    /// The operand with one stride for each of its axes. Where that takes a copy, it keeps their order.
    pub(super) fn shaped(&mut self, operand: Operand) -> Access {
        let Operand { access, shape } = operand;
        if operand.is_shaped() {
            return access.clone();
        }
        let parts = access.layout.split_into(shape).expect("`reshape` has split it");
        let least_stride =
            |part: &Layout| part.strides.iter().map(|stride| stride.abs()).filter(|&it| it > 0).min();
        let order = order_by_strides(&parts.iter().map(least_stride).collect::<Vec<_>>());
        let in_order = joined(order.iter().map(|&axis| &parts[axis]), access.layout.offset);
        let copy = self.copy(&access.with_layout(in_order));
        if !order.is_sorted() {
            self.reordered.insert(copy.buffer);
        }
        copy.with_layout(dense_in_order(shape, &order))
    }

    pub(super) fn map(
        &mut self,
        op: Elementwise,
        operands: &[Operand],
        shape: &[usize],
        dtype: DType,
    ) -> Access {
        let sources = self
            .on_split_axes(operands, shape)
            .unwrap_or_else(|| operands.iter().map(|&operand| self.broadcast(operand, shape)).collect());
        let Some(order) = self.order_after(&sources) else {
            let axes = Dims::from_slice(&sources[0].layout.shape);
            let depth = self.orderless_depth(&sources);
            let value = self.push(Kind::Map(Some(op), sources), &axes, dtype);
            self.orderless.extend(depth.map(|depth| (value.buffer, depth)));
            return Access::dense(value.buffer, shape);
        };
        let mut permuted = SmallVec::<[Access; 2]>::new();
        for source in &sources {
            let source = self.permuted(source, &order);
            permuted.push(self.with_long_rows(source));
        }
        let axes = permuted[0].layout.shape.clone();
        let value = self.push(Kind::Map(Some(op), permuted), &axes, dtype);
        let value = self.restored(&value, &order);
        self.reshape(&value, shape)
    }

    fn broadcast(&mut self, operand: Operand, shape: &[usize]) -> Access {
        let mut source = self.shaped(operand);
        // Positions that repeat, as the classes do for each row of a loss, are quicker to load than to count again,
        // unless loads are what takes the time.
        let is_iota = matches!(self.lowered.values[source.buffer].kind, Kind::Iota);
        if is_iota && !self.target.costs.is_memory_bound && source.layout.len() * REPEATS <= count(shape) {
            source = self.in_memory(&source);
        }
        source.layout = source.layout.expand(shape);
        source
    }

    /// The operands on the axes of one whose axes are split, if all can be read so.
    fn on_split_axes(&self, operands: &[Operand], shape: &[usize]) -> Option<SmallVec<[Access; 2]>> {
        let is_whole = |operand: Operand| count(operand.shape) == count(shape);
        let split = operands.iter().find(|operand| !operand.is_shaped() && is_whole(**operand))?;
        let on_axes = |&operand: &Operand| {
            let access = operand.access;
            let whole = match operand.is_shaped() {
                true => access.with_layout(access.layout.expand(shape)),
                false => is_whole(operand).then(|| access.clone())?,
            };
            reshaped(&whole, &split.access.layout.shape)
        };
        let sources: SmallVec<[Access; 2]> = operands.iter().map(on_axes).collect::<Option<_>>()?;
        self.order_after(&sources).map(|_| sources)
    }

    fn orderless_depth(&self, sources: &[Access]) -> Option<usize> {
        let depth = |source: &Access| match self.is_generated(source) || source.layout.is_broadcast() {
            true => Some(0),
            false => self.orderless.get(&source.buffer).copied().filter(|_| self.lowered.is_aligned(source)),
        };
        let deepest = sources.iter().try_fold(0, |deepest, source| Some(depth(source)?.max(deepest)))?;
        (self.target.channels_last && deepest < MAX_REBUILT_DEPTH).then_some(deepest + 1)
    }

    /// Writes out a small operand that repeats along a short last axis, as a group's mean does along its channels.
    fn with_long_rows(&mut self, source: Access) -> Access {
        let layout = source.layout.coalesced();
        let (run, stride) = layout.innermost();
        if stride != 0 || run >= SHORT_ROW || layout.rank() < 2 {
            return source;
        }
        let mut small = without_broadcast(&source);
        let repeats =
            source.layout.axes().rev().take_while(|&(size, stride)| size == 1 || stride == 0).count();
        let from = small.layout.rank() - repeats;
        small.layout.shape[from..].copy_from_slice(&source.layout.shape[from..]);
        if small.layout.len() > layout.len() / 8 {
            return source;
        }
        let copy = self.copy(&small);
        copy.with_layout(copy.layout.expand(&source.layout.shape))
    }
}

fn reshaped(access: &Access, shape: &[usize]) -> Option<Access> {
    access.layout.view(&View::Reshape, shape).map(|layout| access.with_layout(layout))
}
