//! A linear layer's room for a low-rank adapter, which can be filled through `&self` on a walk over a model.

use std::sync::{Arc, PoisonError, RwLock};

use super::setting::{Change, Setting};
use super::{Module, Param, Slot, Visitor};
use crate::graph::Node;
use crate::shape::Any;

/// Adds `scale * up * down` to a layer's weights.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// `[rank, in]`
    pub down: Param<Any>,
    /// `[out, rank]`
    pub up: Param<Any>,
    pub scale: f64,
}

impl Adapter {
    /// The paths of `down` and `up` within their layer, as in PEFT.
    pub const NAMES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
}

#[derive(Default)]
pub(crate) struct AdapterSlot {
    adapter: RwLock<Option<Adapter>>,
    /// The tied weights that a layer has left, and its own. A walk over a model cannot replace the layer's field.
    untied: RwLock<Option<(Arc<Slot>, Arc<Slot>)>>,
    revision: Setting,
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
        self.with(|Adapter { down, up, scale }| up.project(&down.project(x).mul(x.number(*scale))))
    }
}

/// Without untied weights, which a layer's clone has in its field.
impl Clone for AdapterSlot {
    fn clone(&self) -> Self {
        Self { adapter: RwLock::new(self.with(Adapter::clone)), ..Self::default() }
    }
}

#[diagnostic::do_not_recommend]
impl Module for AdapterSlot {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.with(|adapter| {
            visitor.child(Adapter::NAMES[0], &adapter.down);
            visitor.child(Adapter::NAMES[1], &adapter.up);
        });
    }
}
