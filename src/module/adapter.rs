//! A linear layer's room for a low-rank adapter, which can be filled through `&self` on a walk over a model.

use std::cell::Cell;
use std::sync::{Arc, PoisonError, RwLock};

use super::mode::with_flag;
use super::setting::{Change, Setting};
use super::{Mode, Module, Param, Slot, Stream, Visitor};
use crate::graph::Node;
use crate::shape::Any;
use crate::tensor::Rng;

thread_local! {
    static ARE_DISABLED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread builds its graphs without adapters.
pub(super) fn are_disabled() -> bool {
    ARE_DISABLED.get()
}

/// Builds a graph in which no layer has an adapter. The model may be shared, so it is the thread that is switched.
pub(crate) fn without_adapters<R>(build: impl FnOnce() -> R) -> R {
    with_flag(&ARE_DISABLED, build)
}

/// Adds `scale * up * down` to a layer's weights.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// `[rank, in]`
    pub down: Param<Any>,
    /// `[out, rank]`
    pub up: Param<Any>,
    pub scale: f64,
    /// The share of its input that is dropped in training. Without any there is no stream, and so none in a checkpoint.
    dropout: Option<(f64, Stream)>,
}

impl Adapter {
    /// The paths of `down` and `up` within their layer, as in PEFT.
    pub const NAMES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

    /// It draws on `rng` only if it has dropout.
    pub fn new([down, up]: [Param<Any>; 2], scale: f64, dropout: f64, rng: &mut Rng) -> Self {
        let dropout = if dropout > 0.0 { Some((dropout, Stream::new(rng))) } else { None };
        Self { down, up, scale, dropout }
    }

    pub fn dropout(&self) -> f64 {
        self.dropout.as_ref().map_or(0.0, |&(rate, _)| rate)
    }
}

#[derive(Default)]
pub(crate) struct AdapterSlot {
    adapter: RwLock<Option<Adapter>>,
    /// The tied weights that a layer has left, and its own. A walk over a model cannot replace the layer's field.
    untied: RwLock<Option<(Arc<Slot>, Arc<Slot>)>>,
    revision: Setting,
    /// The layer's and not the adapter's, so that an adapter starts in the mode of the model that gets it.
    mode: Mode,
}

crate::opaque::debug_as_name!([] AdapterSlot);

impl AdapterSlot {
    pub fn with<R>(&self, work: impl FnOnce(&Adapter) -> R) -> Option<R> {
        self.revision.read(Change::Adapter);
        self.adapter.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work)
    }

    pub fn set(&self, adapter: Option<Adapter>) {
        let mut own = self.adapter.write().unwrap_or_else(PoisonError::into_inner);
        if own.is_some() || adapter.is_some() {
            self.revision.advance();
        }
        *own = adapter;
    }

    /// From now on the layer uses `own` in place of `tied`.
    pub fn untie(&self, tied: &Arc<Slot>, own: Arc<Slot>) {
        self.revision.advance();
        *self.untied.write().unwrap_or_else(PoisonError::into_inner) = Some((tied.clone(), own));
    }

    /// The weights that stand in for `field`, the layer's own. There are none once that has been assigned others.
    pub fn untied_from(&self, field: &Slot) -> Option<Arc<Slot>> {
        let untied = self.untied.read().unwrap_or_else(PoisonError::into_inner);
        untied.as_ref().filter(|(tied, _)| tied.current().id == field.id).map(|(_, own)| own.clone())
    }

    /// What it adds to the layer's output.
    #[track_caller]
    pub fn correction(&self, x: &Node) -> Option<Node> {
        if are_disabled() {
            // So that a recording knows that it has a layer which the switch concerns.
            self.revision.read(Change::Adapter);
            return None;
        }
        self.with(|Adapter { down, up, scale, dropout }| {
            let x = match dropout {
                Some((rate, stream)) if self.mode.is_training() => stream.key().dropout(x, *rate),
                _ => x.clone(),
            };
            up.project(&down.project(&x).mul(x.number(*scale)))
        })
    }
}

/// Without untied weights, which a layer's clone has in its field.
impl Clone for AdapterSlot {
    fn clone(&self) -> Self {
        Self { adapter: RwLock::new(self.with(Adapter::clone)), mode: self.mode.clone(), ..Self::default() }
    }
}

#[diagnostic::do_not_recommend]
impl Module for AdapterSlot {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.mode.visit(visitor);
        self.with(|adapter| {
            visitor.child(Adapter::NAMES[0], &adapter.down);
            visitor.child(Adapter::NAMES[1], &adapter.up);
            if let Some((_, stream)) = &adapter.dropout {
                visitor.child("lora_dropout.stream", stream);
            }
        });
    }
}
