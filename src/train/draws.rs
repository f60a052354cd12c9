//! The random tensors that a compiled step draws from its `Rng`. Their keys are numbers of the replay, set for each call.

use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::graph::{Interface, Key, Node, Replay, walk};
use crate::ir::{DType, Op};
use crate::tensor::Rng;

const DRAWS_A_NUMBER: &str = "takes from its `Rng` a plain number, which would stay as it is now, or a tensor that it does \
                              not use; draw a tensor, and choose with `select`";

/// For each draw of a call, in order: where the replay has its key. It has several if the `Rng` was cloned.
pub(super) struct Draws(Vec<Vec<usize>>);

impl Draws {
    /// Adds to `interface` the keys of a closure that was given `Rng::new(seed)`, and has left it as `end`. No node of the
    /// closure has an id below `seed`.
    pub fn find(seed: u64, end: &Rng, interface: &mut Interface) -> Result<Self> {
        let mut rng = Rng::new(seed);
        if rng == *end {
            return Ok(Self(Vec::new()));
        }
        let (visits, _) = walk(&interface.outputs.iter().collect::<Vec<_>>(), |node, _| node.id() > seed);
        let is_half = |node: &&Node| *node.op() == Op::Scalar && node.dtype() == DType::U32;
        let halves: Vec<&Node> = visits.iter().map(|visit| &visit.node).filter(is_half).collect();
        // The halves of a key are built one after the other, and its 64 bits tell it from any other pair of numbers.
        let mut keys = FxHashMap::<_, Vec<&[&Node]>>::default();
        for pair in halves.windows(2) {
            let bits = [pair[0], pair[1]].map(|half| half.arg().map(|arg| arg.bits() as u32));
            keys.entry(bits).or_default().push(pair);
        }
        let mut draws = Vec::new();
        while rng != *end {
            let bits = Key::halves(rng.next_u64()).map(Some);
            let mut numbers = Vec::new();
            for pair in keys.get(&bits).ok_or(Error::not_compilable(DRAWS_A_NUMBER))? {
                numbers.push(interface.numbers.len());
                interface.numbers.extend(pair.iter().copied().cloned());
            }
            draws.push(numbers);
        }
        Ok(Self(draws))
    }

    /// Takes from `rng` what the closure would.
    pub fn bind(&self, replay: &mut Replay, rng: &mut Rng) {
        for numbers in &self.0 {
            let bits = rng.next_u64();
            for &first in numbers {
                replay.set_key(first, bits);
            }
        }
    }
}
