//! The random tensors of a step, which differ from step to step although its function runs once.

use std::cell::Cell;

use rustc_hash::FxHashSet;

use crate::error::{Error, Result};
use crate::graph::{Node, Visit, walk};
use crate::ir::{Binary, Composite, Elementwise, Op};

thread_local! {
    /// The start of the outermost step whose function is running.
    static START: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Marks the time for which a step's function runs. It holds the mark that it has found.
pub(super) struct OpenStep(Option<u64>);

impl OpenStep {
    pub fn since(start: u64) -> Self {
        Self(START.replace(START.get().or(Some(start))))
    }
}

impl Drop for OpenStep {
    fn drop(&mut self) {
        START.set(self.0);
    }
}

/// Evaluation would cut such a tensor from its key, and so give every step the same noise.
pub(in crate::graph) fn require_no_noise_of_a_step(outputs: &[&Node]) -> Result<()> {
    match START.get() {
        Some(start) if !drawn_keys(outputs, start).is_empty() => Err(Error::no_value()),
        _ => Ok(()),
    }
}

/// The halves of the random keys under `roots` that have been drawn since `start`.
pub(super) fn drawn_keys(roots: &[&Node], start: u64) -> Vec<Node> {
    let (visits, _) = walk(roots, |node, _| node.id() > start);
    let mut is_new_number = Vec::with_capacity(visits.len());
    let mut keys = FxHashSet::default();
    for Visit { node, inputs, .. } in &visits {
        let passes_on =
            node.op().is_identity() && inputs.first().is_some_and(|&at| is_new_number[at as usize]);
        is_new_number.push(passes_on || (node.id() > start && *node.op() == Op::Scalar));
        let halves = match node.op() {
            Op::Map(Elementwise::Binary(Binary::Hash)) => 1,
            Op::Composite(Composite::Attention(options) | Composite::AttentionGrad(options)) => {
                2 * usize::from(options.dropout.is_some())
            }
            _ => 0,
        };
        keys.extend(inputs.iter().rev().take(halves).map(|&at| at as usize));
    }
    let is_drawn = |&at: &usize| is_new_number[at] && keys.contains(&at);
    (0..visits.len()).filter(is_drawn).map(|at| visits[at].node.clone()).collect()
}
