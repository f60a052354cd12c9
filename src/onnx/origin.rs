//! What a value is known to be, so that a later operator can use one of our kernels.

use std::rc::Rc;

use crate::graph::{Node, Weights};

/// The product of queries and keys, as far as an exported attention has got with it.
#[derive(Clone)]
pub(super) struct Scores {
    pub queries: Node,
    pub transposed_keys: Node,
    pub scale: f64,
    pub bias: Option<Node>,
}

/// What a value is besides its node, which lets a later operator take a faster way. Nodes are lazy, so those that it
/// passes by cost nothing.
#[derive(Clone, Default)]
pub(super) enum Origin {
    #[default]
    Other,
    /// A parameter as it is kept.
    Weights(Weights),
    Scores(Rc<Scores>),
    /// The softmax of such scores.
    Attended(Rc<Scores>),
    /// Where that is NaN, which is in the rows that see no key.
    Unattended(Rc<Scores>),
}
