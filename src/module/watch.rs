//! How a gradient that is being taken learns what is done with its model, on whichever thread.
//!
//! A thread cannot tell whether it works for the gradient's closure or for someone else. So all that it does with the
//! model is noted, and in the end the loss's graph shows which of it was the closure's work.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashSet;

use super::{BufferUpdate, NamedParam, Slot};
use crate::graph::{Follows, Node, Scope, Scopes, walk};

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One gradient, as the slots of its model see it.
struct Watcher {
    thread: ThreadId,
    gradient: Scopes,
    /// In a model with buffers, it keeps the history of what other threads build, frozen parts too.
    workers: Option<Scopes>,
    /// The weights that are differentiated by, each with its slot's position in the model. A slot has several if
    /// they are replaced meanwhile, through a tied handle.
    variables: Mutex<Vec<(usize, Node)>>,
    requests: Mutex<Vec<Request>>,
    buffer_reads: Mutex<Vec<BufferRead>>,
}

impl Watcher {
    fn is_here(&self) -> bool {
        self.thread == thread::current().id()
    }
}

/// A blend, and who asked for it.
struct Request {
    blend: BufferUpdate,
    thread: ThreadId,
}

/// A read of a buffer on a thread other than the watcher's.
struct BufferRead {
    slot: u64,
    thread: ThreadId,
    node: u64,
}

/// A watcher, as one slot knows it.
struct Watching {
    watcher: Arc<Watcher>,
    /// The slot's position in the model.
    position: usize,
    /// The id of the slot's newest weights among the variables. `None` if it is frozen, or a buffer.
    version: Option<u64>,
}

/// The watchers of one slot, oldest first.
#[derive(Default)]
pub(super) struct Watchers(Mutex<Vec<Watching>>);

impl Watchers {
    /// The scopes that a read of the slot's `weights` belongs to.
    pub fn scopes_of(&self, weights: &Node) -> Scopes {
        let mut scopes = Scopes::default();
        for Watching { watcher, position, version } in locked(&self.0).iter_mut() {
            if let Some(version) = version {
                scopes.add(&watcher.gradient);
                if *version != weights.id() {
                    *version = weights.id();
                    locked(&watcher.variables).push((*position, weights.clone()));
                }
            }
            if let Some(workers) = watcher.workers.as_ref().filter(|_| !watcher.is_here()) {
                scopes.add(workers);
            }
        }
        scopes
    }

    pub fn note_buffer_read(&self, slot: u64, read: &Node) {
        for Watching { watcher, .. } in locked(&self.0).iter().filter(|watching| !watching.watcher.is_here())
        {
            locked(&watcher.buffer_reads).push(BufferRead {
                slot,
                thread: thread::current().id(),
                node: read.id(),
            });
        }
    }

    /// Hands `blend` to the innermost gradient of this thread, and offers it to those of other threads.
    pub fn request(&self, blend: &BufferUpdate) {
        let watching = locked(&self.0);
        let watchers = || watching.iter().map(|watching| &watching.watcher);
        let innermost = watchers().rfind(|watcher| watcher.is_here());
        for watcher in watchers().filter(|watcher| !watcher.is_here()).chain(innermost) {
            locked(&watcher.requests).push(Request { blend: blend.clone(), thread: thread::current().id() });
        }
    }
}

/// While it lives, a gradient is being taken of a model.
pub(super) struct Watch {
    pub scope: Scope,
    _workers: Option<Scope>,
    watcher: Arc<Watcher>,
    slots: Vec<Arc<Slot>>,
}

impl Watch {
    /// The parameters among `named` that are not frozen are its variables.
    pub fn start(named: &[NamedParam]) -> Self {
        let scope = Scope::open(Follows::Gradients);
        let workers = named.iter().any(|named| named.is_buffer).then(|| Scope::open(Follows::Everything));
        let watcher = Arc::new(Watcher {
            thread: thread::current().id(),
            gradient: scope.as_set(),
            workers: workers.as_ref().map(Scope::as_set),
            variables: Mutex::default(),
            requests: Mutex::default(),
            buffer_reads: Mutex::default(),
        });
        for (position, NamedParam { slot, is_buffer, .. }) in named.iter().enumerate() {
            let weights = (!is_buffer && !slot.is_frozen()).then(|| slot.node());
            let version = weights.as_ref().map(Node::id);
            locked(&watcher.variables).extend(weights.map(|weights| (position, weights)));
            locked(&slot.watchers.0).push(Watching { watcher: watcher.clone(), position, version });
        }
        Self {
            scope,
            _workers: workers,
            watcher,
            slots: named.iter().map(|named| named.slot.clone()).collect(),
        }
    }

    /// The weights to differentiate by, and the position of each one's slot in the model.
    pub fn variables(&self) -> (Vec<usize>, Vec<Node>) {
        std::mem::take(&mut *locked(&self.watcher.variables)).into_iter().unzip()
    }

    /// The requests of the closure that gave `loss`: those of its own thread, and those of other threads' work for it.
    pub fn blends(&self, loss: &Node) -> Vec<BufferUpdate> {
        let mut requests = std::mem::take(&mut *locked(&self.watcher.requests));
        let is_own = |request: &Request| request.thread == self.watcher.thread;
        if !requests.iter().all(is_own) {
            let values: Vec<&Node> = requests.iter().map(|request| &request.blend.toward).collect();
            let (of_loss, sharing) = self.ancestry(loss, &values);
            let reads = locked(&self.watcher.buffer_reads);
            requests.retain(|request| {
                let value = request.blend.toward.id();
                let its_reads = reads
                    .iter()
                    .filter(|read| (read.slot, read.thread) == (request.blend.slot, request.thread));
                let nearest_read = its_reads.map(|read| read.node).min_by_key(|read| read.abs_diff(value));
                is_own(request)
                    || sharing.contains(&value)
                    || nearest_read.is_some_and(|read| of_loss.contains(&read))
            });
        }
        let blends: Vec<BufferUpdate> = requests.into_iter().map(|request| request.blend).collect();
        if rayon::current_thread_index().is_some() { self.without_other_jobs(loss, blends) } else { blends }
    }

    /// A thread of rayon's runs other jobs while the closure waits for its own. So of several requests to one buffer, only
    /// those count that come from the loss's work, if any do.
    fn without_other_jobs(&self, loss: &Node, mut blends: Vec<BufferUpdate>) -> Vec<BufferUpdate> {
        let buffers: FxHashSet<u64> = blends.iter().map(|blend| blend.slot).collect();
        if buffers.len() == blends.len() {
            return blends;
        }
        let (_, sharing) = self.ancestry(loss, &blends.iter().map(|blend| &blend.toward).collect::<Vec<_>>());
        let is_of_loss = |blend: &BufferUpdate| sharing.contains(&blend.toward.id());
        let used: FxHashSet<u64> =
            blends.iter().filter(|blend| is_of_loss(blend)).map(|blend| blend.slot).collect();
        blends.retain(|blend| is_of_loss(blend) || !used.contains(&blend.slot));
        blends
    }

    /// The ids of the nodes under `loss` that were built during the watch, and those of the nodes under `values` that
    /// were built from any of them.
    fn ancestry(&self, loss: &Node, values: &[&Node]) -> (FxHashSet<u64>, FxHashSet<u64>) {
        let is_new = |node: &Node| node.id() > self.scope.start();
        let (visits, _) = walk(&[loss], |node, _| is_new(node));
        let of_loss: FxHashSet<u64> =
            visits.iter().map(|visit| &visit.node).filter(|node| is_new(node)).map(Node::id).collect();
        let (visits, _) = walk(values, |node, _| is_new(node));
        let mut sharing = FxHashSet::default();
        for visit in &visits {
            let id = visit.node.id();
            if of_loss.contains(&id) || visit.inputs().any(|input| sharing.contains(&visits[input].node.id()))
            {
                sharing.insert(id);
            }
        }
        (of_loss, sharing)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for slot in &self.slots {
            locked(&slot.watchers.0).retain(|watching| !Arc::ptr_eq(&watching.watcher, &self.watcher));
        }
    }
}
