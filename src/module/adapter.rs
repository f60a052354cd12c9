//! A linear layer's room for a low-rank adapter, which can be filled through `&self` on a walk over a model.

use std::sync::{PoisonError, RwLock};

use super::setting::{Change, Setting};
use super::{Module, Param, Visitor};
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

#[derive(Debug, Default)]
pub(crate) struct AdapterSlot {
    adapter: RwLock<Option<Adapter>>,
    revision: Setting,
}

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

    /// What it adds to the layer's output.
    #[track_caller]
    pub fn correction(&self, x: &Node) -> Option<Node> {
        self.with(|Adapter { down, up, scale }| up.project(&down.project(x).mul(x.number(*scale))))
    }
}

impl Clone for AdapterSlot {
    fn clone(&self) -> Self {
        Self { adapter: RwLock::new(self.with(Adapter::clone)), revision: Setting::default() }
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
