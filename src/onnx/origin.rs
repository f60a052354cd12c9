//! What a value is known to be, so that a later operator can use one of our kernels.

use std::rc::Rc;
use std::sync::Arc;

use super::packed::ByteMatrix;
use super::value::Edge;
use crate::graph::{Node, Weights};
use crate::ir::DType;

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
    /// A constant matrix of bytes, as our kernels take it.
    Bytes(Arc<ByteMatrix>),
    /// Integers, with the same values in f32, which they were computed in.
    Whole(Node),
    Scores(Rc<Scores>),
    /// The softmax of such scores.
    Attended(Rc<Scores>),
    /// Where that is NaN, which is in the rows that see no key.
    Unattended(Rc<Scores>),
}

impl Edge {
    /// Its values in f32, without a detour through integers.
    pub fn as_floats(&self) -> Node {
        match &self.origin {
            Origin::Whole(floats) => floats.clone(),
            _ => self.node().cast(DType::F32),
        }
    }
}
