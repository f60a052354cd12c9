//! FFTs along any axis. The inverses divide by the length.

use super::Raw;
use crate::error::Result;
use crate::graph::Node;
use crate::shape::check;

impl Raw {
    /// Fails unless this and `im` can be the two parts of one complex tensor.
    pub(crate) fn pairs_with(&self, op: &'static str, im: &Self) -> Result<()> {
        if self.node.shape() != im.node.shape() {
            return self.mismatch(op, im, "the real and the imaginary part must have the same sizes");
        }
        Ok(())
    }

    /// The position and the length of `axis`, which is not empty.
    fn transformed_axis(&self, op: &'static str, axis: isize) -> Result<(usize, usize)> {
        let axis = self.axis(op, axis)?;
        let len = self.node.shape()[axis];
        self.require(op, check::not_empty(op, Some(len)))?;
        Ok((axis, len))
    }

    #[track_caller]
    pub(crate) fn fft(&self, im: &Self, axis: isize, inverse: bool) -> Result<[Node; 2]> {
        let op = if inverse { "ifft" } else { "fft" };
        self.pairs_with(op, im)?;
        let (axis, len) = self.transformed_axis(op, axis)?;
        let parts = Node::fft(&[self, im].map(|part| with_last(&part.node, axis)), inverse);
        let scaled = |part: Node| if inverse { part.div(len as f64) } else { part };
        Ok(parts.map(|part| with_last(&scaled(part), axis).cast(self.node.dtype())))
    }

    pub(crate) fn rfft(&self, axis: isize) -> Result<[Node; 2]> {
        let (axis, _) = self.transformed_axis("rfft", axis)?;
        Ok(with_last(&self.node, axis).rfft().map(|part| with_last(&part, axis).cast(self.node.dtype())))
    }

    #[track_caller]
    pub(crate) fn irfft(&self, im: &Self, axis: isize, len: usize) -> Result<Node> {
        self.pairs_with("irfft", im)?;
        let (axis, bins) = self.transformed_axis("irfft", axis)?;
        self.require("irfft", check::irfft(Some(bins), Some(len)))?;
        let values = Node::irfft(&[self, im].map(|part| with_last(&part.node, axis)), len);
        Ok(with_last(&values.div(len as f64), axis).cast(self.node.dtype()))
    }
}

/// Swaps `axis` with the last one, and so is its own inverse.
fn with_last(x: &Node, axis: usize) -> Node {
    x.transpose(axis, x.rank() - 1)
}
