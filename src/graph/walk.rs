//! The one traversal of the graph, which needs no recursion and visits each node once.

use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::node::{Node, State};
use crate::ir::{Instr, Origin, Site};

pub(crate) struct Visit {
    pub node: Node,
    /// Positions of earlier visits. Empty where the walk stopped.
    pub inputs: SmallVec<[u32; 4]>,
    /// The handles on it that are not inputs of visited nodes.
    pub outside_handles: usize,
}

impl Visit {
    pub fn inputs(&self) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        self.inputs.iter().map(|&input| input as usize)
    }

    pub(super) fn to_instr(&self, slot: Option<u32>, origin: Origin) -> Instr {
        let node = &self.node;
        Instr {
            op: node.op().clone(),
            inputs: SmallVec::from_slice(&self.inputs),
            shape: SmallVec::from_slice(node.shape()),
            dtype: node.dtype(),
            slot,
            origin,
        }
    }
}

/// The line of each visit. A node inside of an op has none of its own, and gets that of its first user.
pub(crate) fn sites(visits: &[Visit]) -> Vec<Option<Site>> {
    let mut sites = vec![None; visits.len()];
    for (at, visit) in visits.iter().enumerate().rev() {
        sites[at] = visit.node.site().or(sites[at]);
        visit.inputs().for_each(|input| sites[input] = sites[at].or(sites[input]));
    }
    sites
}

/// The nodes under `roots` in the order in which they were built, and the roots' positions among them.
///
/// `descend` is asked once for each node, from the newest to the oldest, whether to go on to its inputs.
pub(crate) fn walk(
    roots: &[&Node],
    mut descend: impl FnMut(&Node, &State) -> bool,
) -> (Vec<Visit>, Vec<usize>) {
    const ROOT: u32 = u32::MAX;
    /// A node, and the visit and the input of it that lead there.
    struct Edge(Option<Node>, u32, u32);

    let mut edges: Vec<Edge> = Vec::with_capacity(32);
    edges.extend((0..).zip(roots).map(|(at, &root)| Edge(Some(root.clone()), ROOT, at)));
    // Every user of a node is newer than it, so all edges to the newest node are in the heap together.
    let mut heap: BinaryHeap<(u64, u32)> = (0..).zip(roots).map(|(edge, root)| (root.id(), edge)).collect();
    let mut visits = Vec::<Visit>::with_capacity(4);
    let mut root_positions = vec![0; roots.len()];
    while let Some(&(id, _)) = heap.peek() {
        let position = visits.len() as u32;
        let mut node = None;
        let mut inside_handles = 1;
        while let Some(&(_, edge)) = heap.peek().filter(|&&(next, _)| next == id) {
            heap.pop();
            let Edge(target, user, input) = &mut edges[edge as usize];
            node = target.take();
            if *user == ROOT {
                root_positions[*input as usize] = position as usize;
            } else {
                visits[*user as usize].inputs[*input as usize] = position;
                inside_handles += 1;
            }
        }
        let node = node.expect("an edge is followed once");
        let outside_handles = node.handles().saturating_sub(inside_handles);
        let mut inputs = SmallVec::new();
        let state = node.state();
        if descend(&node, &state) {
            for (at, input) in (0..).zip(&state.inputs) {
                heap.push((input.id(), edges.len() as u32));
                edges.push(Edge(Some(input.clone()), position, at));
                inputs.push(0);
            }
        }
        drop(state);
        visits.push(Visit { node, inputs, outside_handles });
    }
    visits.reverse();
    let last = visits.len().saturating_sub(1);
    visits.iter_mut().flat_map(|visit| &mut visit.inputs).for_each(|input| *input = last as u32 - *input);
    root_positions.iter_mut().for_each(|root| *root = last - *root);
    (visits, root_positions)
}
