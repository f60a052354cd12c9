//! Handles that share a slot, and how clones of them come to share one too.
//!
//! A derived `Clone` copies one field at a time, and never says where a model begins or ends. So each clone of a tied
//! handle starts with a slot of its own, and joins its relatives when they turn out to be parts of one model. One that is
//! differentiated or changed alone before that has no relatives any more.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use super::Slot;
use super::setting::{Change, Setting};
use crate::error::{Error, Result};
use crate::graph::Node;

pub(super) struct Handle {
    slot: Arc<Slot>,
    /// Tells tied handles apart. A clone has its original's.
    name: u64,
    /// Tells a trace that a model has dropped this handle.
    presence: Setting,
}

/// What a slot knows of its handles and its relatives.
#[derive(Default)]
pub(super) struct Ties {
    is_tied: AtomicBool,
    lineage: Mutex<Option<Lineage>>,
    /// The relative that has taken this slot's place.
    joined: OnceLock<Arc<Slot>>,
}

/// A slot's place in a family. It holds only while the slot has the weights of `version`.
#[derive(Clone)]
struct Lineage {
    family: Arc<Family>,
    version: u64,
    /// Of the handles that were cloned into the slot. The original has none.
    names: Vec<u64>,
    was_frozen: bool,
}

/// The clones of one tied parameter's weights, oldest first.
type Family = Mutex<Vec<Member>>;

#[derive(Clone)]
struct Member {
    slot: Weak<Slot>,
    name: u64,
    thread: ThreadId,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// While a model is being duplicated: the copy of each slot so far.
    static COPIES: RefCell<Option<FxHashMap<u64, Arc<Slot>>>> = const { RefCell::new(None) };
}

/// Within `clone`, the copies of tied handles are tied to each other, and to nothing else.
pub(super) fn keeping_ties<M>(clone: impl FnOnce() -> M) -> M {
    struct Restore(Option<FxHashMap<u64, Arc<Slot>>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            COPIES.set(self.0.take());
        }
    }
    let outer = COPIES.replace(Some(FxHashMap::default()));
    let _restore = Restore(outer);
    clone()
}

impl Slot {
    /// This slot, or the one that has taken its place.
    pub fn current(self: &Arc<Self>) -> &Arc<Self> {
        let mut slot = self;
        while let Some(next) = slot.ties.joined.get() {
            slot = next;
        }
        slot
    }

    /// Whether a second handle has ever been tied to it.
    pub fn is_tied(&self) -> bool {
        self.ties.is_tied.load(Relaxed)
    }

    fn lineage(&self) -> Option<Lineage> {
        let mut lineage = locked(&self.ties.lineage);
        lineage.take_if(|lineage| lineage.version != self.lock().id());
        lineage.clone()
    }

    /// Whether it is a clone that may yet join a relative.
    pub(super) fn has_relatives(&self) -> bool {
        self.lineage().is_some_and(|lineage| !lineage.names.is_empty())
    }

    /// For a slot of a model that is being trained, which so has all the parts that it is going to have.
    pub(super) fn leave_relatives(&self) {
        locked(&self.ties.lineage).take_if(|lineage| !lineage.names.is_empty());
    }

    /// The family that its clones belong to, if they may have to be tied.
    fn family(&self) -> Option<Arc<Family>> {
        if let Some(lineage) = self.lineage() {
            return Some(lineage.family);
        }
        if !self.ties.is_tied.load(Relaxed) {
            return None;
        }
        let version = self.lock().id();
        let original = || Lineage { family: Arc::default(), version, names: Vec::new(), was_frozen: false };
        Some(locked(&self.ties.lineage).get_or_insert_with(original).family.clone())
    }
}

impl Handle {
    pub fn new(slot: Arc<Slot>) -> Self {
        Self { slot, name: Node::fresh_id(), presence: Setting::default() }
    }

    pub fn slot(&self) -> &Arc<Slot> {
        self.slot.current()
    }

    /// For a graph that is being built on its weights.
    pub fn note_use(&self) {
        self.presence.read(Change::Replaced);
    }

    pub fn shared(&self) -> Self {
        self.slot().ties.is_tied.store(true, Relaxed);
        Self::new(self.slot().clone())
    }

    pub fn copy(&self) -> Self {
        let slot = self.duplicated_slot().unwrap_or_else(|| self.cloned_slot());
        Self { slot, name: self.name, presence: Setting::default() }
    }

    /// `None` outside [`keeping_ties`].
    fn duplicated_slot(&self) -> Option<Arc<Slot>> {
        COPIES.with_borrow_mut(|copies| {
            let entry = copies.as_mut()?.entry(self.slot().id);
            let entry = entry.and_modify(|copy| copy.ties.is_tied.store(true, Relaxed));
            Some(entry.or_insert_with(|| self.slot().copy()).clone())
        })
    }

    fn cloned_slot(&self) -> Arc<Slot> {
        let copy = self.slot().copy();
        let Some(family) = self.slot().family() else { return copy };
        let mut members = locked(&family);
        let is_gone = |member: &mut Member| member.slot.strong_count() == 0;
        while members.pop_if(is_gone).is_some() {}
        if members.len() == members.capacity() {
            members.retain_mut(|member| !is_gone(member));
        }
        members.push(Member { slot: Arc::downgrade(&copy), name: self.name, thread: thread::current().id() });
        drop(members);
        let (version, was_frozen) = (copy.lock().id(), copy.is_marked_frozen());
        *locked(&copy.ties.lineage) = Some(Lineage { family, version, names: vec![self.name], was_frozen });
        copy
    }

    /// Joins the relatives that were cloned in a row with this handle. With no model at hand, that is all there is to go by.
    pub fn join_neighbours(&self) -> Result<()> {
        let Some(Lineage { family, .. }) = self.slot().lineage() else { return Ok(()) };
        let is_own =
            |member: &Member| member.name == self.name && member.slot.as_ptr() == Arc::as_ptr(&self.slot);
        let mut members = locked(&family).clone();
        let Some(thread) = members.iter().find(|member| is_own(member)).map(|own| own.thread) else {
            return Ok(());
        };
        members.retain(|member| member.thread == thread);
        let forwards = row_with(members.iter(), is_own);
        let mut backwards = row_with(members.iter().rev(), is_own);
        backwards.reverse();
        let is_joined = |slot: &Arc<Slot>| Arc::ptr_eq(slot.current(), self.slot());
        let is_settled = locked(&self.slot().ties.lineage).as_ref().is_some_and(|own| own.names.len() > 1);
        if forwards.iter().map(Arc::as_ptr).eq(backwards.iter().map(Arc::as_ptr)) {
            join_relatives(&forwards);
        } else if !is_settled && !forwards.iter().chain(&backwards).all(is_joined) {
            return Err(Error::custom(
                "set: a tied parameter has been cloned both alone and with its model, so it is not known which \
                 clones are tied; copy the model or the part with `duplicate`",
            ));
        }
        Ok(())
    }
}

/// Cuts `members` into rows in which no name comes twice, and gives the slots of the row with the one that `is_own`.
fn row_with<'a>(
    members: impl Iterator<Item = &'a Member>,
    is_own: impl Fn(&Member) -> bool,
) -> Vec<Arc<Slot>> {
    let mut row = Vec::<&Member>::new();
    for member in members {
        if row.iter().any(|earlier| earlier.name == member.name) {
            if row.iter().any(|earlier| is_own(earlier)) {
                break;
            }
            row.clear();
        }
        row.push(member);
    }
    row.iter().filter_map(|member| member.slot.upgrade()).collect()
}

/// Ties the relatives among `slots`, which are in one model, in the order in which they were cloned. Two clones of one
/// handle stay apart.
pub(super) fn join_relatives(slots: &[Arc<Slot>]) {
    static JOINING: Mutex<()> = Mutex::new(());
    if slots.len() < 2 {
        return;
    }
    let _joining = locked(&JOINING);
    let mut slots: Vec<&Arc<Slot>> = slots.iter().map(Slot::current).collect();
    slots.sort_by_key(|slot| slot.id);
    slots.dedup_by_key(|slot| slot.id);
    let mut latest = FxHashMap::<*const Family, &Arc<Slot>>::default();
    for slot in slots {
        let Some(lineage) = slot.lineage() else { continue };
        let family = Arc::as_ptr(&lineage.family);
        let has_joined = latest.get(&family).is_some_and(|earlier| join(earlier, slot, &lineage));
        if !has_joined {
            latest.insert(family, slot);
        }
    }
}

/// Lets `earlier` take the place of `later`, unless they have a name in common.
fn join(earlier: &Arc<Slot>, later: &Arc<Slot>, lineage: &Lineage) -> bool {
    let mut own = locked(&earlier.ties.lineage);
    let Some(own) = own.as_mut().filter(|own| !own.names.iter().any(|name| lineage.names.contains(name)))
    else {
        return false;
    };
    own.names.extend(&lineage.names);
    // Either may have been frozen or thawed as a part of the clone.
    if later.is_marked_frozen() != lineage.was_frozen {
        earlier.set_frozen(later.is_marked_frozen());
    }
    earlier.ties.is_tied.store(true, Relaxed);
    later.ties.joined.set(earlier.clone()).is_ok()
}
