//! Determinants. Those of the small matrices of geometry need no factorization, and so not the feature `linalg`.

use super::Outputs;
use super::checked::{one, raw, require};
use crate::error::Result;
use crate::graph::Node;
use crate::onnx::call::Call;

/// The terms of an expansion grow as the factorial of this.
const LARGEST_EXPANDED: usize = 4;

/// That of the last rows and these `columns`, by Laplace's expansion, with two axes of size 1 at the end.
fn expanded(x: &Node, columns: &[usize]) -> Node {
    let [rows, cols] = [x.rank() - 2, x.rank() - 1];
    let row = x.shape()[rows] - columns.len();
    let mut total = Node::constant(if columns.is_empty() { 1.0 } else { 0.0 }, &[1, 1], x.dtype());
    for (at, &column) in columns.iter().enumerate() {
        let minor = expanded(x, &[&columns[..at], &columns[at + 1..]].concat());
        let term = x.narrow(rows, row, 1).narrow(cols, column, 1).mul(minor);
        total = if at % 2 == 0 { total.add(term) } else { total.sub(term) };
    }
    total
}

pub(super) fn determinant(call: &Call) -> Result<Outputs> {
    let x = call.real(0)?;
    let side = raw(x).size("Det", -2)?;
    require(side == raw(x).size("Det", -1)?, format_args!("the shape {:?} is not square", x.shape()))?;
    #[cfg(feature = "linalg")]
    if side > LARGEST_EXPANDED {
        return one(raw(x).det()?);
    }
    require(
        side <= LARGEST_EXPANDED,
        "without the feature `linalg`, it is not implemented for more than 4 rows",
    )?;
    let batch = &x.shape()[..x.rank() - 2];
    let columns: Vec<usize> = (0..side).collect();
    one(x.in_wide_type(|x| expanded(x, &columns)).expand(&[batch, &[1, 1]].concat()).reshape(batch))
}
