//! Resizing an axis by interpolation. Positions are rounded as PyTorch rounds them.

use super::Node;
use crate::ir::{DType, Site, Unary};

impl Node {
    /// The position `i` of the result takes the element at `floor(i * size / len)`.
    pub fn resize_nearest(&self, axis: usize, len: usize, site: Site) -> Self {
        let size = self.shape()[axis];
        if len.is_multiple_of(size) {
            return self.repeat(axis, len / size, true);
        }
        let scale = f64::from(size as f32 / len as f32);
        let sources = Self::iota(&[len], DType::U32).cast(DType::F32).mul(scale).cast(DType::U32);
        self.index_select(axis, &sources.min((size - 1) as f64), site)
    }

    /// Each element is a weighted mean of two. The axes are aligned by their ends, or if `by_centers`, by the centers of
    /// their first and last elements.
    pub fn resize_linear(&self, axis: usize, len: usize, by_centers: bool, site: Site) -> Self {
        let size = self.shape()[axis];
        if len == size {
            return self.clone();
        }
        let last = (size - 1) as f64;
        let positions = Self::iota(&[len], DType::U32).cast(self.dtype());
        let sources = match by_centers {
            true => positions.mul(last / (len - 1).max(1) as f64),
            false => positions.add(0.5).mul(size as f64 / len as f64).sub(0.5).max(0.0),
        };
        let lower = sources.unary(Unary::Floor);
        let share = sources.sub(&lower).regroup(1..1, &vec![1; self.rank() - 1 - axis]);
        let at = |index: Self| self.index_select(axis, &index.min(last), site);
        let lower = lower.cast(DType::U32);
        at(lower.clone()).mul(share.rsub(1.0)).add(at(lower.add(1.0)).mul(share))
    }
}
