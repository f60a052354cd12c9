//! Where each token of a forward pass stands in its own sequence.

use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::shape::{Dim, Size, check};
use crate::tensor::raw::Raw;
use crate::{Tensor, shape, sizes};

/// The position of each token of a batch `[batch, length]` in its own sequence.
///
/// The rows of a batch may start at different positions, as when sessions share a step. Give them to
/// [`Rotary::at_positions`](super::Rotary::at_positions) or [`LearnedPositions::forward_each`](super::LearnedPositions::forward_each).
#[derive(Clone)]
pub struct Positions {
    /// u32 `[batch, length]`, or `[1, length]` if all rows have the same.
    pub(crate) indices: Node,
    /// u32 `[batch, 1]` or `[1, 1]`: the tokens of each whole sequence, including those that are still to be read.
    pub(crate) lengths: Node,
    /// The length that the sequences will reach, if their cache cannot be filled again when they get there.
    pub(crate) final_length: Option<usize>,
    pub(crate) wants_only_last: bool,
    dependence: Arc<Mutex<LengthDependence>>,
}

crate::opaque::debug_as_name!([] Positions);

/// How the keys in a cache depend on the length that their sequence had when they were computed.
#[derive(Clone, Default)]
pub(crate) struct LengthDependence {
    /// A sequence that crosses one of these lengths must be read again, as under LongRoPE.
    pub thresholds: Vec<usize>,
    /// Keys from a sequence longer than this do not serve a shorter one, as under dynamic scaling.
    pub stretches_from: Option<usize>,
}

impl Positions {
    /// `0..len` in every row.
    pub fn new(len: usize) -> Self {
        Self::following(&Tensor::zeros(), len)
    }

    /// `len` positions from `start` on in every row, as after a cache's [`position`](super::KvCache::position).
    #[track_caller]
    pub fn following(start: &Tensor<(), u32>, len: usize) -> Self {
        let indices = Node::iota(&[1, len], DType::U32).add(start.node());
        Self::of(indices, start.node().add(len as f64).reshape(&[1, 1]))
    }

    /// A position for each token, as for padded or packed documents. transformers' `position_ids`.
    #[track_caller]
    pub fn from_tensor<B: Dim, L: Dim>(indices: &Tensor<shape![B, L], u32>) -> Self {
        let indices = indices.node().clone();
        let lengths = indices.reduce(crate::ir::Reduction::Max, &[1]).add(1.0);
        Self::of(indices, lengths)
    }

    /// Positions that start from 0 in each packed document, for the `ids` of
    /// [`AttentionOptions::documents`](crate::AttentionOptions::documents).
    #[track_caller]
    pub fn in_documents<B: Dim, L: Dim>(ids: &Tensor<shape![B, L], u32>) -> Self {
        let starts = ids.node().document_bounds(Location::caller()).fixed_narrow(2, 0, 1).squeeze(&[2]);
        Self::from_tensor(&Tensor::<shape![B, L], u32>::wrap(starts.positions(1).sub(&starts)))
    }

    pub(crate) fn of(indices: Node, lengths: Node) -> Self {
        Self { indices, lengths, final_length: None, wants_only_last: false, dependence: Arc::default() }
    }

    /// The rows that have positions of their own: the batch, or 1 if all share theirs. A bias need have no more.
    pub fn rows(&self) -> usize {
        self.indices.shape()[0]
    }

    /// The positions of a batch of these sizes.
    ///
    /// # Panics
    /// If they are for other sizes.
    #[track_caller]
    pub fn to_tensor<B: Dim, L: Dim>(&self, batch: Size<B>, len: Size<L>) -> Tensor<shape![B, L], u32> {
        let zeros = Tensor::<_, u32>::zeros_sized(sizes![batch, len]);
        let fits = self.require_for("Positions", &zeros.raw, 1);
        Tensor::checked(fits.map(|()| self.indices.expand(zeros.node().shape())))
    }

    /// The positions of `x` whose hidden states are wanted: all of them, or in decoding only the last of each row.
    ///
    /// A model may call it after its last attention, and so spare the rest of that layer for a prompt's other tokens.
    #[track_caller]
    pub fn wanted<B: Dim, L: Dim, D: Dim>(&self, x: &Tensor<shape![B, L, D]>) -> Tensor<shape![B, L, D]> {
        let len = x.node().shape()[1];
        if self.wants_only_last && len > 1 && L::SIZE.is_none() {
            return Tensor::wrap(x.node().narrow(1, len - 1, 1));
        }
        x.clone()
    }

    /// The positions of the tokens that [`wanted`](Self::wanted) keeps, for the layers after it that add no keys to a cache.
    #[must_use]
    pub fn of_wanted(&self) -> Self {
        let len = self.indices.shape()[1];
        if self.wants_only_last && len > 1 {
            return Self { indices: self.indices.narrow(1, len - 1, 1), ..self.clone() };
        }
        self.clone()
    }

    /// Fails unless `x` has their batch as its first axis, and their length along `axis`.
    #[track_caller]
    pub(crate) fn require_for(&self, layer: &'static str, x: &Raw, axis: isize) -> Result<()> {
        let [batch, len] = [0, 1].map(|axis| self.indices.shape()[axis]);
        x.require(
            layer,
            check::equal(Some(len), Some(x.size(layer, axis)?), "it is for # positions, but is given #"),
        )?;
        if batch == 1 {
            return Ok(());
        }
        x.require(
            layer,
            check::equal(Some(batch), Some(x.size(layer, 0)?), "it is for # sequences, but is given #"),
        )
    }

    /// For a rope to say how it depends on `lengths`, and for a session to learn that.
    pub(crate) fn length_dependence(&self) -> std::sync::MutexGuard<'_, LengthDependence> {
        self.dependence.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
