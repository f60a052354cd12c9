//! All that a model remembers of its sequences.

use std::panic::Location;

use super::{KvCache, Owner};
use crate::graph::Node;
use crate::shape::Shape;
use crate::tensor::{raw, shape_error};
use crate::{Error, Result, Tensor};

/// What a language model remembers of the tokens that it has read: a [`KvCache`] for each attention layer, and any other
/// tensors, such as the states of Mamba's layers.
///
/// A model is given one in [`backbone`](crate::models::LanguageModel::backbone), and need not know whose it is. In a
/// session it is paged, and stands for several sequences.
#[derive(Clone, Debug)]
pub struct Cache {
    /// What a layer gets when it first asks. `None` if nothing is kept.
    fresh: Option<KvCache>,
    pub(crate) layers: Vec<KvCache>,
    pub(crate) states: Vec<Option<State>>,
    /// Whether it lasts for only one pass, from no states.
    is_probe: bool,
}

/// One of the other tensors.
#[derive(Clone)]
pub(crate) struct State(pub Node);

crate::opaque::debug_as_name!([] State);

impl Cache {
    /// One that keeps nothing, for a forward pass over whole sequences.
    pub fn none() -> Self {
        Self { fresh: None, layers: Vec::new(), states: Vec::new(), is_probe: false }
    }

    /// For a batch of sequences that grow together, up to `capacity` tokens.
    pub fn new(capacity: usize) -> Self {
        Self { fresh: Some(KvCache::new(capacity)), ..Self::none() }
    }

    /// One whose layers only note their shapes, in a pass of `[batch, length]` tokens.
    pub(crate) fn probing(tokens: [usize; 2]) -> Self {
        let fresh = KvCache { owner: Owner::Probe { tokens, shape: None }, ..KvCache::new(crate::ir::PAGE) };
        Self { fresh: Some(fresh), ..Self::none() }
    }

    /// For learning what a model keeps of its first token.
    pub(crate) fn for_probe() -> Self {
        Self { is_probe: true, ..Self::probing([1, 1]) }
    }

    pub(crate) fn longest_layer(&self) -> usize {
        self.layers.iter().map(|layer| layer.len).max().unwrap_or(0)
    }

    /// The cache of these `rows` of its `batch` sequences.
    #[track_caller]
    pub(crate) fn select(&self, rows: &Node, batch: usize) -> Result<Self> {
        let mut selected = self.clone();
        for layer in &mut selected.layers {
            let (Some(stores), Some(sizes)) = (&mut layer.stores, &mut layer.sizes) else { continue };
            if sizes.len() < 4 || sizes[0] != batch {
                return raw::fail("select", "the first axis of each layer's keys must be the batch");
            }
            sizes[0] = rows.len();
            for store in stores {
                let pages = store.shape()[0] / batch.max(1);
                *store = store.regroup(0..1, &[batch, pages]).gather_rows(rows, Location::caller());
                *store = store.regroup(0..2, &[rows.len() * pages]);
            }
        }
        for State(state) in selected.states.iter_mut().flatten() {
            if state.shape()[0] != batch {
                return raw::fail("select", "the first axis of each state must be the batch");
            }
            *state = state.gather_rows(rows, Location::caller());
        }
        Ok(selected)
    }

    /// That of the attention layer with this number, as `forward_cached` takes it. Count the layers from 0.
    pub fn layer(&mut self, index: usize) -> Option<&mut KvCache> {
        let fresh = self.fresh.as_ref()?;
        if index >= self.layers.len() {
            self.layers.resize(index + 1, fresh.clone());
        }
        Some(&mut self.layers[index])
    }

    /// Lets `update` read and replace the state with this number. Count the states from 0, apart from the layers.
    ///
    /// A state's first axis is the batch, and its other sizes never change. Before the first token it is `None` or zeros, which
    /// must mean the same.
    ///
    /// # Panics
    /// If the state of this number does not have the shape `S`.
    #[track_caller]
    pub fn with_state<S: Shape, R>(
        &mut self,
        index: usize,
        update: impl FnOnce(&mut Option<Tensor<S>>) -> R,
    ) -> R {
        if index >= self.states.len() {
            self.states.resize(index + 1, None);
        }
        if self.is_probe && self.states[index].is_some() {
            let problem =
                format_args!("state {index} is used twice in one pass; give each layer its own number");
            shape_error::report::<()>(raw::fail("Cache", problem));
        }
        let mut state = None;
        if let Some(State(node)) = self.states[index].take() {
            let fits = S::AXES.admit(node.shape()).map_err(|problem| Error::shape("Cache", problem));
            state = Some(Tensor::checked(fits.map(|()| node)));
        }
        let result = update(&mut state);
        if state.as_ref().is_some_and(|state| state.node().rank() == 0) {
            shape_error::report::<()>(raw::fail(
                "Cache",
                "a state's first axis must be the batch, and this one has none",
            ));
        }
        if self.fresh.is_some() {
            self.states[index] = state.map(|state| State(state.raw.node));
        }
        result
    }
}
