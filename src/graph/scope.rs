//! The time during which a gradient is being taken, and nodes must keep their history.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::Node;
use crate::error::{Error, Result};

thread_local! {
    static OPEN_HERE: Cell<usize> = const { Cell::new(0) };
}

static OPEN: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static OLDEST_OPEN: AtomicU64 = AtomicU64::new(u64::MAX);

/// The start of the oldest open scope on any thread. No gradient can pass through a node older than that.
pub(super) fn oldest_open() -> u64 {
    OLDEST_OPEN.load(Relaxed)
}

fn update(change: impl FnOnce(&mut Vec<u64>)) {
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    change(&mut open);
    OLDEST_OPEN.store(open.iter().copied().min().unwrap_or(u64::MAX), Relaxed);
}

impl Node {
    /// For an `op` that leaves the graph: an error where it would cut a gradient that this thread is taking.
    pub fn refuse_if_tracked(&self, op: &'static str) -> Result<()> {
        if OPEN_HERE.get() > 0 && self.is_tracked() { Err(Error::NoGradient { op }) } else { Ok(()) }
    }
}

/// While it lives, whatever any thread builds from its variables is tracked.
pub(crate) struct Scope {
    pub start: u64,
    pub variables: Vec<Node>,
}

impl Scope {
    pub fn open(variables: Vec<Node>) -> Self {
        let start = Node::fresh_id();
        update(|open| open.push(start));
        OPEN_HERE.set(OPEN_HERE.get() + 1);
        variables.iter().for_each(|variable| _ = variable.watchers().fetch_add(1, Relaxed));
        Self { start, variables }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.variables.iter().for_each(|variable| _ = variable.watchers().fetch_sub(1, Relaxed));
        OPEN_HERE.set(OPEN_HERE.get().saturating_sub(1));
        update(|open| open.retain(|&start| start != self.start));
    }
}
