//! Losses over classes, which lie along the axis 1.

use super::Outputs;
use super::checked::{all, raw, require, reshape};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::Call;

/// `takes_logits` says that the first input has yet to go through a log-softmax.
pub(super) fn loss(call: &Call, takes_logits: bool) -> Result<Outputs> {
    let (x, labels) = (call.real(0)?, call.node(1)?.cast(DType::I64));
    require(x.rank() == labels.rank() + 1 && x.rank() > 1, "it needs a label for each row of classes")?;
    let logs = if takes_logits { super::reduce::log_softmax(&x.widened(), 1) } else { x.widened() };
    let counts = match call.int("ignore_index")? {
        Some(ignored) => labels.ne(ignored as f64),
        None => Node::constant(1.0, labels.shape(), DType::Bool),
    };
    let labels = labels.only_where(&counts, 0.0);
    let weights = match call.optional(2) {
        Some(weights) => {
            raw(&reshape(&weights.cast(logs.dtype()), &[x.shape()[1]])?).gather_rows(&raw(&labels))?
        }
        None => Node::constant(1.0, labels.shape(), logs.dtype()),
    };
    let chosen = raw(&logs).gather(1, &raw(&labels.unsqueeze(1)))?.squeeze(&[1]);
    let losses = chosen.neg().mul(&weights).only_where(&counts, 0.0);
    let loss = match call.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => losses.total().div(weights.only_where(&counts, 0.0).total()),
        "sum" => losses.total(),
        _ => losses,
    };
    all([loss, logs].map(|result| result.cast(x.dtype())))
}
