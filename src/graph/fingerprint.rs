//! Tells whether two graphs compute the same, in whichever order their nodes were built.

use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;

use super::node::Value;
use super::replay::number_node;
use super::{Interface, Node, walk};
use crate::error::{Error, Result};
use crate::ir::{Arg, Op};

/// A hash of all that the outputs are computed from, apart from the values of the inputs and the numbers.
///
/// An input counts by its position. Any other node from before `start` counts by its identity, and is evaluated, so that
/// no replay computes it again. Newer data counts by its contents.
pub(crate) fn fingerprint(interface: &Interface, start: u64) -> Result<u64> {
    let inputs: FxHashMap<u64, usize> = interface.inputs.iter().map(Node::id).zip(0..).collect();
    let mut numbers: Vec<u64> = interface.numbers.iter().map(|number| number_node(number).id()).collect();
    numbers.sort_unstable();
    let (visits, outputs) = walk(&interface.outputs.iter().collect::<Vec<_>>(), |node, state| {
        node.id() > start && !inputs.contains_key(&node.id()) && matches!(state.value, Value::Pending)
    });
    let mut hashes = Vec::<u64>::with_capacity(visits.len());
    for visit in &visits {
        let node = &visit.node;
        let mut hasher = DefaultHasher::new();
        (node.shape(), node.dtype()).hash(&mut hasher);
        if let Some(input) = inputs.get(&node.id()) {
            ("input", input).hash(&mut hasher);
        } else if node.id() < start {
            node.id().hash(&mut hasher);
            node.resident()?;
        } else if node.is_evaluated() {
            let mut bytes = Vec::new();
            node.array()?.write_to(&mut bytes).map_err(Error::custom)?;
            bytes.hash(&mut hasher);
        } else {
            node.op().hash(&mut hasher);
            visit.inputs().for_each(|input| hashes[input].hash(&mut hasher));
            // The mark of a recomputation is a node's id.
            let is_fixed = numbers.binary_search(&node.id()).is_err() && *node.op() != Op::Recompute;
            if let Some(Arg::Bits(bits)) = node.arg().filter(|_| is_fixed) {
                bits.hash(&mut hasher);
            }
            node.numbers_in_body().for_each(|bits| bits.hash(&mut hasher));
        }
        hashes.push(hasher.finish());
    }
    let mut hasher = DefaultHasher::new();
    outputs.into_iter().for_each(|output| hashes[output].hash(&mut hasher));
    Ok(hasher.finish())
}
