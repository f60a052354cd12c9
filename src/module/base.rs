//! Which weights are still those of the base model, so that a file of adapters can hold all the others.
//!
//! The base is what was first loaded into a model, or else what it held when it first got adapters. Every write gives a
//! slot a node with a new id, so no writer needs to know of this, apart from those that keep the values.

use std::sync::{Arc, MutexGuard, PoisonError};

use super::{NamedParam, Slot};
use crate::graph::Node;

#[derive(Clone, Copy)]
struct Base {
    /// Copies of the slot have the same one.
    id: u64,
    /// The id of the node that has the base model's values.
    version: u64,
}

/// How a slot stands to the base model.
#[derive(Clone, Copy, Default)]
pub(super) struct Provenance {
    base: Option<Base>,
    is_untied: bool,
}

/// Makes the weights as they are now the base, unless some of them have one. The others, such as a new head, then get none.
pub(crate) fn establish(named: &[NamedParam]) {
    if named.iter().all(|named| named.slot.provenance().base.is_none()) {
        named.iter().for_each(|named| named.slot.set_base(Node::fresh_id()));
    }
}

impl Slot {
    fn provenance(&self) -> MutexGuard<'_, Provenance> {
        self.provenance.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_base(&self, id: u64) {
        let version = self.node().id();
        self.provenance().base = Some(Base { id, version });
    }

    /// `None` unless it holds weights of a base model. Two slots with one id hold the same ones.
    pub(crate) fn base_id(&self) -> Option<u64> {
        let base = self.provenance().base?;
        (base.version == self.node().id()).then_some(base.id)
    }

    /// For a `change` of the device or the precision.
    pub(super) fn keeping_base(&self, change: impl FnOnce()) {
        let id = self.base_id();
        change();
        if let Some(id) = id {
            self.set_base(id);
        }
    }

    /// A copy for a layer that leaves its tie.
    pub(crate) fn untied_copy(&self) -> Arc<Self> {
        let copy = self.copy();
        copy.provenance().is_untied = true;
        copy
    }

    /// Whether the base model ties these weights to others, and this one no longer does.
    pub(crate) fn is_untied(&self) -> bool {
        self.provenance().is_untied
    }

    /// For a new copy of `original`.
    pub(super) fn inherit_base(&self, original: &Self) {
        *self.provenance() = *original.provenance();
        if let Some(id) = original.base_id() {
            self.set_base(id);
        }
    }
}
