//! Donation: lets a run overwrite an input that nothing will read again, and gives it back if the run fails.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use super::Visit;
use super::capture::Capture;
use super::node::{Node, Ready, Value};
use super::sources::Sources;
use crate::backend::{Bindings, Storage, Vacated};
use crate::ir::{Composite, Op};

/// Held for reading by each run that has been lent a value, so that a thread that meets one can wait.
static LENDING: RwLock<()> = RwLock::new(());

/// Once the lenders are done, either a value is back or nothing needs it any more.
pub(super) fn wait_for_lenders() {
    drop(LENDING.write().unwrap_or_else(PoisonError::into_inner));
}

/// An input that may be overwritten.
pub(super) struct Donor {
    /// Its position among the visits.
    at: usize,
    slot: usize,
}

impl Capture {
    /// For each node, whether something that is still pending after this run will lead to it.
    fn still_needed(&self) -> Vec<bool> {
        let mut leads_on: Vec<bool> = self.visits.iter().map(|visit| visit.outside_handles > 0).collect();
        let mut lets_go = vec![false; leads_on.len()];
        let mut needed = vec![false; leads_on.len()];
        for &output in &self.program.outputs {
            lets_go[output] = !self.visits[output].node.scopes().any_is_open();
        }
        for (at, visit) in self.visits.iter().enumerate().rev() {
            if leads_on[at] && !lets_go[at] {
                visit.inputs().for_each(|input| (leads_on[input], needed[input]) = (true, true));
            }
        }
        needed
    }

    /// Notes the donations in the program, and returns those that can go through.
    pub fn donate(&mut self, donations: &[(usize, &Node)]) -> Vec<Donor> {
        let position =
            |donor: &Node| self.visits.binary_search_by_key(&donor.id(), |visit| visit.node.id()).ok();
        // With the handles that may be left on each: the caller's, or none on what an op is about to overwrite.
        let given = donations.iter().filter_map(|&(output, donor)| Some((output, position(donor)?, 1)));
        let overwritten = self.program.outputs.iter().enumerate().filter_map(|(output, &at)| {
            let instr = &self.program.instrs[at];
            matches!(instr.op, Op::Overwrite { .. } | Op::Composite(Composite::WritePages(_)))
                .then(|| (output, instr.inputs[0] as usize, 0))
        });
        let mut offers: Vec<_> = given.chain(overwritten).collect();
        offers.retain(|&(_, at, _)| matches!(self.program.instrs[at].op, Op::Input(_)));
        if offers.is_empty() {
            return Vec::new();
        }
        // If another thread has evaluated a node meanwhile, the count of handles on its inputs may be too low.
        let is_as_walked = |visit: &Visit| visit.inputs.is_empty() || !visit.node.state().inputs.is_empty();
        let counts_hold = self.visits.iter().all(is_as_walked);
        let mut needed = self.still_needed();
        let mut donors = Vec::new();
        for (output, at, handles) in offers {
            let slot = self.program.instrs[at].slot();
            // Always in the key, so that whether a donation goes through never changes the plan.
            self.program.donations.push((output, slot));
            if counts_hold && self.visits[at].outside_handles == handles && !needed[at] {
                // So that it is given only once.
                needed[at] = true;
                donors.push(Donor { at, slot });
            }
        }
        donors
    }
}

/// The values that a run has taken from their nodes. If it panics, they may be half overwritten, and are lost.
pub(super) struct Loan<'a> {
    lent: Vec<Lent<'a>>,
    _lending: Option<RwLockReadGuard<'static, ()>>,
}

struct Lent<'a> {
    node: &'a Node,
    slot: usize,
    array: Vacated,
    sources: Sources,
}

impl<'a> Loan<'a> {
    /// Leaves the run's bindings as the only holders of the donors' memory.
    pub fn new(visits: &'a [Visit], donors: &[Donor]) -> Self {
        let _lending = (!donors.is_empty()).then(|| LENDING.read().unwrap_or_else(PoisonError::into_inner));
        let lend = |&Donor { at, slot }: &Donor| {
            let node = &visits[at].node;
            let Value::Ready(ready) = std::mem::replace(&mut node.state().value, Value::Lent) else {
                return None;
            };
            Some(Lent { node, slot, array: ready.array.vacate(), sources: ready.sources })
        };
        Self { lent: donors.iter().filter_map(lend).collect(), _lending }
    }

    /// After a run that has succeeded, whose results have taken their place.
    pub fn settle(mut self) {
        self.lent.clear();
    }

    /// After a run that has failed, and so has written none of them, except for slots of a KV cache that are not in use yet.
    pub fn give_back(mut self, bindings: &Bindings) {
        for Lent { node, slot, array, sources } in self.lent.drain(..) {
            let storage: Arc<Storage> =
                bindings.inputs[slot].clone().expect("an input's slot holds its data");
            node.state().value = Value::Ready(Box::new(Ready { array: array.refill(storage), sources }));
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.lent.iter().for_each(|lent| lent.node.state().value = Value::Lost);
    }
}
