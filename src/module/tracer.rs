//! Finds the weights, the random keys and the settings that a function uses while it is being traced, on whichever thread.
//!
//! A trace is not told its model, so it notes every read in the process, and keeps those that its results come from.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Slot;
use super::setting::{Reading, Settings};
use super::stream::Source;
use crate::error::{Error, Result};
use crate::graph::{Follows, Key, Node, Scope, Scopes, walk};

/// What an open trace has noted.
struct Notes {
    start: u64,
    thread: ThreadId,
    scope: Scopes,
    /// By the id of the read.
    weights: FxHashMap<u64, (Arc<Slot>, ThreadId)>,
    keys: Vec<Draw>,
    settings: Vec<(Reading, ThreadId)>,
}

pub(super) struct Draw {
    pub source: Arc<Source>,
    pub key: Key,
    /// Whether it was made on the trace's own thread, where it has not moved its stream on.
    pub is_own: bool,
}

/// Oldest first.
static OPEN: Mutex<Vec<Notes>> = Mutex::new(Vec::new());
/// Their number, so that a read takes no lock when there are none.
static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);

fn lock() -> MutexGuard<'static, Vec<Notes>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open_traces() -> Option<MutexGuard<'static, Vec<Notes>>> {
    (OPEN_COUNT.load(SeqCst) > 0).then(lock)
}

fn scopes_of(traces: &[Notes]) -> Scopes {
    let mut scopes = Scopes::default();
    traces.iter().for_each(|notes| scopes.add(&notes.scope));
    scopes
}

/// Those of all open traces, which every read belongs to.
pub(super) fn open_scopes() -> Scopes {
    open_traces().map_or_else(Scopes::default, |traces| scopes_of(&traces))
}

pub(super) fn note_read(slot: &Arc<Slot>, read: &Node) {
    if let Some(mut traces) = open_traces() {
        for notes in traces.iter_mut() {
            notes.weights.insert(read.id(), (slot.clone(), thread::current().id()));
        }
    }
}

pub(super) fn note_setting(reading: impl Fn() -> Reading) {
    if let Some(mut traces) = open_traces() {
        for notes in traces.iter_mut() {
            notes.settings.push((reading(), thread::current().id()));
        }
    }
}

pub(super) fn draw_key(source: &Arc<Source>) -> Key {
    let Some(mut traces) = open_traces() else { return Key::new(source.draw()) };
    let innermost = traces.iter().rposition(|notes| notes.thread == thread::current().id());
    // Tracing uses up no draw, since each call makes its own. Any other thread may be doing real work.
    let bits = if innermost.is_some() { 0 } else { source.draw() };
    let scopes = scopes_of(&traces);
    let key = Key(Key::new(bits).0.map(|half| half.alias_in(scopes.clone())));
    for (at, notes) in traces.iter_mut().enumerate() {
        notes.keys.push(Draw { source: source.clone(), key: key.clone(), is_own: Some(at) == innermost });
    }
    key
}

/// What a traced function has used besides its arguments.
pub(super) struct Reads {
    pub weights: Vec<(Arc<Slot>, Node)>,
    /// In the order in which they were drawn.
    pub keys: Vec<Draw>,
    pub settings: Settings,
}

/// While it lives, a function is being traced.
pub(super) struct Tracer(Scope);

impl Tracer {
    pub fn start() -> Self {
        let scope = Scope::open(Follows::Everything);
        lock().push(Notes {
            start: scope.start(),
            thread: thread::current().id(),
            scope: scope.as_set(),
            weights: FxHashMap::default(),
            keys: Vec::new(),
            settings: Vec::new(),
        });
        OPEN_COUNT.fetch_add(1, SeqCst);
        Self(scope)
    }

    pub fn scope(&self) -> &Scope {
        &self.0
    }

    fn take_notes(&self) -> Option<Notes> {
        let notes = lock().extract_if(.., |notes| notes.start == self.0.start()).next()?;
        OPEN_COUNT.fetch_sub(1, SeqCst);
        Some(notes)
    }

    /// The reads that `outputs` come from. An error if a value on the way has been computed, and so would stand still.
    pub fn reads_behind(&self, outputs: &[Node]) -> Result<Reads> {
        let Notes { thread, weights, mut keys, settings, .. } = self.take_notes().expect("a trace ends once");
        let is_traced = |node: &Node| self.0.contains(node) && !weights.contains_key(&node.id());
        let (visits, _) = walk(&outputs.iter().collect::<Vec<_>>(), |node, _| is_traced(node));
        let nodes = || visits.iter().map(|visit| &visit.node);
        if nodes().any(|node| is_traced(node) && node.is_evaluated()) {
            return Err(Error::no_value());
        }
        let is_used =
            |key: &Key| visits.binary_search_by_key(&key.0[0].id(), |visit| visit.node.id()).is_ok();
        // An unused draw still moves its stream on, as it would without the trace.
        keys.retain(|draw| draw.is_own || is_used(&draw.key));
        let mut used = Vec::new();
        let mut workers = FxHashSet::from_iter([thread]);
        for node in nodes() {
            if let Some((slot, reader)) = weights.get(&node.id()) {
                used.push((slot.clone(), node.clone()));
                workers.insert(*reader);
            }
        }
        // A setting leaves no mark in the graph, so it counts if its thread has worked for the function.
        let settings = settings.into_iter().filter(|(_, reader)| workers.contains(reader));
        Ok(Reads {
            weights: used,
            keys,
            settings: Settings::new(settings.map(|(reading, _)| reading).collect()),
        })
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.take_notes();
    }
}
