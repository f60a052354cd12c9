//! Losses.

use std::panic::Location;

use crate::graph::Node;
use crate::shape::{At, Labels};
use crate::tensor::raw::Raw;
use crate::{Float, Index, Tensor};

/// The mean of `-log(softmax(logits)[label])`, for logits `[.., classes]` and labels `[..]`.
///
/// It neither overflows nor takes the logarithm of 0. A label out of range is an error at evaluation.
#[track_caller]
pub fn cross_entropy<S, L, T: Float>(logits: &Tensor<S, T>, labels: &Tensor<L, impl Index>) -> Tensor<(), T>
where
    S: At<-1, Without: Labels<L>>,
{
    Tensor::wrap(mean_cross_entropy(&logits.raw, &labels.raw))
}

#[track_caller]
fn mean_cross_entropy(logits: &Raw, labels: &Raw) -> Node {
    const OP: &str = "cross_entropy";
    if logits.node.shape()[..logits.axis(OP, -1)] != *labels.node.shape() {
        logits.misfit(OP, labels, "there must be one label for each row of logits");
    }
    let losses =
        logits.node.cross_entropy(&labels.node.checked_below(logits.size(OP, -1), Location::caller()));
    losses.mean(&losses.all_axes()).reshape(&[]).cast(logits.node.dtype())
}
