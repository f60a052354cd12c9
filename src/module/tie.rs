//! Handles that share a slot, and how copies of them come to share one too.
//!
//! A derived `Clone` copies one field at a time, and never says where a model begins or ends. So a copy of a tied handle
//! stays open for the other handles of its tie to join. Where that guess is wrong, using the model says so.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use super::Slot;
use crate::graph::Node;

pub(super) struct Handle {
    pub slot: Arc<Slot>,
    /// Shared by tied handles only.
    tie: Arc<Tie>,
    id: u64,
    /// If `clone` has made it from a tied handle.
    pub origin: Option<Origin>,
}

/// The open copy of each thread.
#[derive(Default)]
struct Tie(Mutex<FxHashMap<ThreadId, OpenCopy>>);

struct OpenCopy {
    slot: Weak<Slot>,
    tie: Weak<Tie>,
    /// Those of the original's weights and of the copy's.
    versions: [u64; 2],
    /// The handles that have been copied into it.
    handles: Vec<u64>,
}

/// The ids of the slot and the handle that a handle was copied from, and of the slot that it got.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    slot: u64,
    handle: u64,
    copy: u64,
}

thread_local! {
    /// While a model is being duplicated: the copy of each parameter so far.
    static COPIES: RefCell<Option<FxHashMap<u64, Handle>>> = const { RefCell::new(None) };
}

/// Within `clone`, the copies of tied handles are tied to each other, and to nothing else.
pub(super) fn keeping_ties<M>(clone: impl FnOnce() -> M) -> M {
    struct Restore(Option<FxHashMap<u64, Handle>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            COPIES.set(self.0.take());
        }
    }
    let _restore = Restore(COPIES.replace(Some(FxHashMap::default())));
    clone()
}

impl Handle {
    pub fn new(slot: Arc<Slot>) -> Self {
        Self::tied(slot, Arc::default())
    }

    fn tied(slot: Arc<Slot>, tie: Arc<Tie>) -> Self {
        Self { slot, tie, id: Node::fresh_id(), origin: None }
    }

    pub fn shared(&self) -> Self {
        Self::tied(self.slot.clone(), self.tie.clone())
    }

    pub fn copy(&self) -> Self {
        let fresh = || Self::new(self.slot.copy());
        if Arc::strong_count(&self.tie) == 1 {
            return fresh();
        }
        let duplicate = COPIES.with_borrow_mut(|copies| {
            Some(copies.as_mut()?.entry(self.slot.id).or_insert_with(fresh).shared())
        });
        duplicate.unwrap_or_else(|| self.clone_tied())
    }

    fn clone_tied(&self) -> Self {
        let versions = |copy: &Slot| [self.slot.node().id(), copy.node().id()];
        let mut open = self.tie.0.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, open| open.tie.strong_count() > 0);
        let join = |open: OpenCopy| {
            let copy = Self::tied(open.slot.upgrade()?, open.tie.upgrade()?);
            (open.versions == versions(&copy.slot) && !open.handles.contains(&self.id))
                .then_some((copy, open.handles))
        };
        let joined = open.remove(&thread::current().id()).and_then(join);
        let (copy, mut handles) = joined.unwrap_or_else(|| (Self::new(self.slot.copy()), Vec::new()));
        handles.push(self.id);
        let [slot_id, copy_id] = [self.slot.id, copy.slot.id];
        let (slot, tie) = (Arc::downgrade(&copy.slot), Arc::downgrade(&copy.tie));
        open.insert(thread::current().id(), OpenCopy { slot, tie, versions: versions(&copy.slot), handles });
        Self { origin: Some(Origin { slot: slot_id, handle: self.id, copy: copy_id }), ..copy }
    }
}

/// `copies` are those in one model. Two slots from one original are two models' worth only if some handle went into both.
///
/// # Panics
/// Otherwise, since then a part that was cloned alone has taken the place of its twin.
pub(super) fn require_whole(copies: &[Origin]) {
    let mut handles = FxHashMap::<u64, FxHashMap<u64, Vec<u64>>>::default();
    for origin in copies {
        handles.entry(origin.slot).or_default().entry(origin.copy).or_default().push(origin.handle);
    }
    for by_copy in handles.values() {
        let fullest =
            by_copy.values().max_by_key(|handles| handles.len()).expect("a slot is listed with its copy");
        let overlaps = |handles: &Vec<u64>| handles.iter().any(|handle| fullest.contains(handle));
        assert!(
            by_copy.values().all(overlaps),
            "this model was cloned just after a tied part of it, which has untied it; copy either with `duplicate`"
        );
    }
}
