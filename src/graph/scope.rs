//! Scopes: the time during which a gradient is taken or a function traced, and the nodes that belong to it.
//!
//! A scope starts from aliases of its variables, and a node belongs to the scopes of its inputs, whichever thread
//! builds it. An evaluated node keeps its inputs for as long as one of its own scopes is open, and no longer.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::Node;
use super::node::WeakNode;
use crate::error::{Error, Result};

/// Along which edges of the graph a scope spreads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Follows {
    /// Those that a gradient can pass: not `detach`, and not into integers.
    Gradients,
    Everything,
}

struct Shared {
    /// Below the id of every node that belongs to it.
    start: u64,
    thread: ThreadId,
    follows: Follows,
    is_open: AtomicBool,
    /// Whether its own thread has asked for the value of one of its nodes.
    was_read: AtomicBool,
    /// The evaluated nodes that keep their inputs for it.
    evaluated: Mutex<Vec<WeakNode>>,
}

impl Shared {
    fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    fn evaluated(&self) -> MutexGuard<'_, Vec<WeakNode>> {
        self.evaluated.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes `node` for when the scope closes. False if it has.
    fn keep(&self, node: &Node) -> bool {
        let mut evaluated = self.evaluated();
        if !self.is_open() {
            return false;
        }
        // So that a long closure holds nothing of the nodes that it has dropped.
        if evaluated.len() == evaluated.capacity() {
            evaluated.retain(WeakNode::is_alive);
            let alive = evaluated.len();
            evaluated.reserve(alive);
        }
        evaluated.push(node.downgrade());
        true
    }
}

/// A scope, which is open until this is dropped.
pub(crate) struct Scope(Arc<Shared>);

impl Scope {
    pub fn open(follows: Follows) -> Self {
        Self(Arc::new(Shared {
            start: Node::fresh_id(),
            thread: thread::current().id(),
            follows,
            is_open: AtomicBool::new(true),
            was_read: AtomicBool::new(false),
            evaluated: Mutex::default(),
        }))
    }

    /// Nodes with lower ids were built before it opened.
    pub fn start(&self) -> u64 {
        self.0.start
    }

    /// The set of this scope alone.
    pub fn as_set(&self) -> Scopes {
        Scopes(Some(Arc::new([self.0.clone()])))
    }

    pub fn was_read(&self) -> bool {
        self.0.was_read.load(SeqCst)
    }

    pub fn contains(&self, node: &Node) -> bool {
        node.scopes().open().any(|scope| Arc::ptr_eq(scope, &self.0))
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.is_open.store(false, SeqCst);
        let evaluated = std::mem::take(&mut *self.0.evaluated());
        for node in evaluated.iter().filter_map(WeakNode::upgrade) {
            if !node.scopes().any_is_open() {
                node.state().inputs.clear();
            }
        }
    }
}

/// A set of scopes, oldest first. Those that have closed no longer count. Most nodes share their input's.
#[derive(Clone, Default)]
pub(crate) struct Scopes(Option<Arc<[Arc<Shared>]>>);

impl Scopes {
    fn open(&self) -> impl Iterator<Item = &Arc<Shared>> {
        self.0.as_deref().unwrap_or_default().iter().filter(|scope| scope.is_open())
    }

    pub(super) fn any_is_open(&self) -> bool {
        self.open().next().is_some()
    }

    fn includes(&self, other: &Self) -> bool {
        let mut own = self.open();
        other.open().all(|scope| own.any(|own| Arc::ptr_eq(own, scope)))
    }

    fn from_sorted(scopes: Vec<Arc<Shared>>) -> Self {
        Self((!scopes.is_empty()).then(|| scopes.into()))
    }

    pub fn add(&mut self, other: &Self) {
        if self.includes(other) {
            return;
        }
        if other.includes(self) {
            return self.clone_from(other);
        }
        let mut both: Vec<Arc<Shared>> = self.open().chain(other.open()).cloned().collect();
        both.sort_unstable_by_key(|scope| scope.start);
        both.dedup_by_key(|scope| scope.start);
        *self = Self::from_sorted(both);
    }

    pub(super) fn of_all(nodes: &[&Node]) -> Self {
        let mut scopes = Self::default();
        nodes.iter().for_each(|node| scopes.add(node.scopes()));
        scopes
    }

    /// Those that spread along an edge of the graph.
    pub(super) fn passed_on(self, passes_gradients: bool) -> Self {
        if passes_gradients || self.0.is_none() {
            return self;
        }
        Self::from_sorted(self.open().filter(|scope| scope.follows == Follows::Everything).cloned().collect())
    }

    /// For those of a node whose value is asked for.
    pub(super) fn note_evaluation(&self) {
        let own = self.open().filter(|scope| scope.thread == thread::current().id());
        own.for_each(|scope| scope.was_read.store(true, SeqCst));
    }

    /// Whether an evaluated `node` of these scopes must keep its inputs. The last of them to close then drops those.
    pub(super) fn keep_history_of(&self, node: &Node) -> bool {
        self.open().filter(|scope| scope.keep(node)).count() > 0
    }

    /// For an `op` that leaves the graph: an error where it would cut a gradient that this thread is taking.
    ///
    /// Another thread cannot tell whether it works for that gradient, so it goes on, and [`Node::cut_from`] lets
    /// the gradient fail if it does get there.
    pub fn refuse_to_cut(&self, op: &'static str) -> Result<()> {
        let is_taken_here = |scope: &Arc<Shared>| {
            scope.follows == Follows::Gradients && scope.thread == thread::current().id()
        };
        if self.open().any(is_taken_here) { Err(Error::no_gradient(op)) } else { Ok(()) }
    }
}
