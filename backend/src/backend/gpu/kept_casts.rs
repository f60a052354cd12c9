//! Supplies a plan with its weights in bf16, which are cast once and then kept beside the weights in f32.
//!
//! One launch makes all of a plan's casts. They are kept once no weight has changed between two runs, and go as all that is
//! `derived` does: when a weight is changed or dropped, and when the GPU's memory is short.

use std::mem::take;
use std::sync::Arc;

use super::Executable;
use crate::backend::derived::{Found, Name};
use crate::backend::{Bindings, Storage};
use crate::compile::{WeightCast, WeightCasts};
use crate::error::Result;
use crate::ir::{Arg, Program, vec_bytes};

pub(in crate::backend) struct KeptCasts {
    /// It has an output for each of the casts.
    executable: Executable,
    casts: Vec<WeightCast>,
    first_slot: usize,
}

impl KeptCasts {
    pub fn new(casts: WeightCasts, prepare: impl FnOnce(Program) -> Result<Executable>) -> Result<Self> {
        let WeightCasts { program, casts, first_slot } = casts;
        Ok(Self { executable: prepare(program)?, casts, first_slot })
    }

    pub fn heap_bytes(&self) -> usize {
        self.executable.heap_bytes() + vec_bytes(&self.casts)
    }

    /// Runs `work` with the casts among the inputs. All inputs lie on the GPU.
    pub fn supply(
        &self,
        bindings: &mut Bindings,
        work: impl FnOnce(&mut Bindings) -> Result<()>,
    ) -> Result<()> {
        let casts = self.kept_or_made(bindings)?;
        // The caller may have slots that the program does not use.
        let unused = (bindings.args.split_off(self.first_slot), bindings.inputs.split_off(self.first_slot));
        for cast in casts {
            bindings.push(Arg::Bits(0), Some(cast));
        }
        let outcome = work(bindings);
        bindings.args.splice(self.first_slot.., unused.0);
        bindings.inputs.splice(self.first_slot.., unused.1);
        outcome
    }

    fn kept_or_made(&self, bindings: &mut Bindings) -> Result<Vec<Arc<Storage>>> {
        let mut kept = Vec::with_capacity(self.casts.len());
        let mut has_changed = false;
        for cast in &self.casts {
            match with_name(cast, bindings, |weights, name| weights.derived.find(name, weights.place())) {
                Found::Kept(storage) => kept.push(storage),
                Found::Due => {}
                Found::New => has_changed = true,
            }
        }
        if kept.len() == self.casts.len() {
            return Ok(kept);
        }
        // So that their memory can be had, if it is short.
        drop(kept);
        let made = self.make(bindings)?;
        if !has_changed {
            for (cast, storage) in self.casts.iter().zip(&made) {
                with_name(cast, bindings, |weights, name| weights.derived.keep(name, storage));
            }
        }
        Ok(made)
    }

    /// It leaves the bindings as they were, since their spares and outputs are the plan's.
    fn make(&self, bindings: &mut Bindings) -> Result<Vec<Arc<Storage>>> {
        let (spares, outputs) = (take(&mut bindings.spares), take(&mut bindings.outputs));
        let outcome = self.executable.run(bindings);
        let made = take(&mut bindings.outputs);
        (bindings.spares, bindings.outputs) = (spares, outputs);
        bindings.results.clear();
        outcome.map(|()| made.into_iter().map(|array| array.storage).collect())
    }
}

/// Gives `work` the weights that a cast is kept beside, and its name there.
fn with_name<R>(cast: &WeightCast, bindings: &Bindings, work: impl FnOnce(&Storage, Name) -> R) -> R {
    let (first, offset) = bindings.input(cast.sources[0]);
    let others = cast.sources[1..].iter().map(|&slot| bindings.input(slot));
    let others: Vec<(u64, isize)> =
        others.map(|(storage, offset)| (storage.derived.version(), offset)).collect();
    work(first, Name { offset, key: &cast.recipe, others: &others })
}
