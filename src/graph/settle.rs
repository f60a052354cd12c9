//! Keeping the graph of a long loop short.

use super::{Node, evaluate};
use crate::error::Result;

/// Evaluates `nodes`, so that they let go of their history. It does nothing for those of a gradient, a trace or a `vmap`,
/// which need that history or have no values.
pub(crate) fn settle(nodes: &[&Node]) -> Result<()> {
    let can_settle = |node: &&Node| !node.scopes().any_is_open() && !node.comes_from_an_example();
    let pending = nodes.iter().copied().filter(|node| !node.is_evaluated());
    evaluate(&pending.filter(can_settle).collect::<Vec<_>>())
}
