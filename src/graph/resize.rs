//! Resizing an axis by interpolation. The caller says where on the old axis each new element lies.

use super::Node;
use crate::ir::{DType, Site, Unary};

/// The weight of an old element, by its distance from a new one.
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    Linear,
    /// With its slope at a distance of 1.
    Cubic(f64),
}

impl Kernel {
    fn weight(self, distance: &Node) -> Node {
        let Self::Cubic(slope) = self else { return distance.rsub(1.0).max(0.0) };
        let inner = distance.mul(slope + 2.0).sub(slope + 3.0).mul(distance.square()).add(1.0);
        let outer = distance.sub(5.0).mul(distance).add(8.0).mul(distance).sub(4.0).mul(slope);
        inner.only_where(&distance.le(1.0), outer.only_where(&distance.lt(2.0), 0.0))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub kernel: Kernel,
    /// At least 1. Against aliasing, the kernel is as many times wider as the axis shrinks.
    pub stretch: f64,
    /// Whether what lies beyond the ends is left out. Otherwise it repeats the ends.
    pub excludes_outside: bool,
}

impl Filter {
    /// How many old elements make a new one.
    pub fn taps(self) -> usize {
        let radius = if let Kernel::Linear = self.kernel { 1.0 } else { 2.0 };
        2 * (radius * self.stretch).ceil() as usize
    }
}

/// Up to this many taps are added one by one, which fuses into one loop.
const UNROLLED_TAPS: usize = 4;

impl Node {
    /// The elements along `axis` at a vector of `places`, which are rounded down and held within the axis.
    pub fn sample_nearest(&self, axis: usize, places: &Self, site: Site) -> Self {
        let last = (self.shape()[axis] - 1) as f64;
        self.index_select(axis, &places.max(0.0).cast(DType::U32).min(last), site)
    }

    /// A weighted mean of the elements along `axis` around each of `sources`, a vector of this node's type.
    pub fn interpolate(&self, axis: usize, sources: &Self, filter: Filter, site: Site) -> Self {
        let (len, taps) = (sources.len(), filter.taps());
        let offsets = Self::iota(&[taps, 1], DType::U32).cast(self.dtype()).sub((taps / 2 - 1) as f64);
        let places = sources.unary(Unary::Floor).add(offsets);
        let mut weights = filter.kernel.weight(&places.sub(sources).abs().div(filter.stretch));
        if filter.excludes_outside {
            let is_outside = places.lt(0.0).max(places.gt((self.shape()[axis] - 1) as f64));
            weights = weights.except_where(&is_outside, 0.0);
        }
        if filter.excludes_outside || filter.stretch != 1.0 {
            weights = weights.div(weights.sum(&[0]));
        }
        let weights = weights.regroup(2..2, &vec![1; self.rank() - 1 - axis]);

        if taps > UNROLLED_TAPS {
            let points = self.sample_nearest(axis, &places.reshape(&[places.len()]), site);
            return points.regroup(axis..axis + 1, &[taps, len]).mul(weights).sum(&[axis]).squeeze(&[axis]);
        }
        let term = |tap: usize| {
            let row = |table: &Self| table.narrow(0, tap, 1).squeeze(&[0]);
            self.sample_nearest(axis, &row(&places), site).mul(row(&weights))
        };
        let mut sum = term(0);
        for tap in 1..taps {
            sum = sum.add(term(tap));
        }
        sum
    }
}
