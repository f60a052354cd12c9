//! Sequences and optional values, which only the operators of `ops::control` and `ops::sequence` see.

use std::rc::Rc;

use super::call::fail;
use super::value::Edge;
use crate::error::Result;

/// The tensors in one sequence. Adding one copies the list, so the time to fill it grows with the square of this.
pub(super) const MAX_SEQUENCE: usize = 1 << 16;

/// What a name of the graph stands for while it is being built. An optional value that is there is just that value.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(Edge),
    Sequence(Rc<[Rc<Edge>]>),
    Absent,
}

impl From<Edge> for Item {
    fn from(edge: Edge) -> Self {
        Self::Tensor(edge)
    }
}

impl Item {
    pub fn sequence_of(edges: impl ExactSizeIterator<Item = Rc<Edge>>) -> Result<Self> {
        if edges.len() > MAX_SEQUENCE {
            return fail(format_args!(
                "a sequence has {} tensors, and the limit is {MAX_SEQUENCE}",
                edges.len()
            ));
        }
        Ok(Self::Sequence(edges.collect()))
    }

    pub fn tensor(&self) -> Result<&Edge> {
        match self {
            Self::Tensor(edge) => Ok(edge),
            Self::Sequence(_) => fail("it needs a tensor, but is given a sequence"),
            Self::Absent => fail("it needs a tensor, but is given an optional value that is absent"),
        }
    }

    /// All the tensors in it.
    pub fn edges(&self) -> Vec<&Edge> {
        match self {
            Self::Tensor(edge) => vec![edge],
            Self::Sequence(edges) => edges.iter().map(Rc::as_ref).collect(),
            Self::Absent => Vec::new(),
        }
    }
}
