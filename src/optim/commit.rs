//! Replaces the weights and the optimizer's state: all of them, or after an error none.
//!
//! Every step ends here, whether its graph has just been built or is replayed.

use std::sync::MutexGuard;

use smallvec::SmallVec;

use super::Core;
use crate::error::Result;
use crate::graph::{self, Node, Replay};
use crate::module::NamedParam;

/// A parameter or a buffer that a step changes.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// Its position among the model's.
    pub at: usize,
    /// Whether the rule updates it, and so has a state for it.
    pub is_trained: bool,
}

/// A step in progress, which holds the locks of the model's parameters and buffers.
pub(super) struct Commit<'a> {
    pub core: &'a mut Core,
    named: &'a [NamedParam],
    /// Locking up to so many allocates nothing.
    pub values: SmallVec<[MutexGuard<'a, Node>; 512]>,
    is_done: bool,
}

impl<'a> Commit<'a> {
    /// `named` is sorted by slot, which is one order on every thread, since two models may share parameters.
    pub fn lock(core: &'a mut Core, named: &'a [NamedParam]) -> Self {
        Self { core, named, values: named.iter().map(|named| named.slot.lock()).collect(), is_done: false }
    }

    /// Evaluates `others`, and `new` in the place of the targets' tensors. Each trained target has a state.
    pub fn evaluate(&mut self, targets: &[Target], new: Vec<Node>, others: &[Node]) -> Result<()> {
        let mut old: Vec<&Node> = Vec::with_capacity(new.len());
        for &Target { at, is_trained } in targets {
            old.push(&self.values[at]);
            if is_trained {
                old.extend(&self.core.states[&self.named[at].slot.id].tensors);
            }
        }
        let mut donations = Vec::with_capacity(new.len());
        for (at, (old, new)) in old.into_iter().zip(&new).enumerate() {
            // What a rule hands back unchanged is still needed.
            if !new.is_evaluated() {
                donations.push((others.len() + at, old));
            }
        }
        graph::evaluate_donating(&others.iter().chain(&new).collect::<Vec<_>>(), &donations)?;
        let mut new = new.into_iter();
        self.for_each_tensor(targets, &mut |tensor| *tensor = new.next().expect("each has a new value"));
        self.count_step(targets);
        Ok(())
    }

    /// The same for a replay whose state is the targets' tensors, and whose other inputs are bound.
    pub fn replay(&mut self, targets: &[Target], replay: &mut Replay) -> Result<()> {
        replay.update(&mut |visit| self.for_each_tensor(targets, visit))?;
        self.count_step(targets);
        Ok(())
    }

    /// Visits the value of each target, followed by the tensors of its state.
    fn for_each_tensor(&mut self, targets: &[Target], visit: &mut dyn FnMut(&mut Node)) {
        for &Target { at, is_trained } in targets {
            visit(&mut self.values[at]);
            if is_trained {
                self.core.state_mut(&self.named[at]).tensors.iter_mut().for_each(&mut *visit);
            }
        }
    }

    fn count_step(&mut self, targets: &[Target]) {
        for target in targets.iter().filter(|target| target.is_trained) {
            self.core.state_mut(&self.named[target.at]).steps += 1;
        }
        self.core.steps += 1;
        self.is_done = true;
    }
}

/// A step that has failed takes away the first states that were made for it.
impl Drop for Commit<'_> {
    fn drop(&mut self) {
        if !self.is_done {
            self.core.states.retain(|_, state| state.steps > 0);
        }
    }
}
