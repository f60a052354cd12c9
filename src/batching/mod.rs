//! `vmap`: rewrites the graph of one example into that of a batch, whose values have one more axis in front.

mod for_loop;
mod rules;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::graph::composite::Results;
use crate::graph::{Node, Visit, sites, walk};
use crate::ir::{Arg, Dims, Op};

/// An input of an op.
#[derive(Clone, Copy)]
struct Operand<'a> {
    /// As one example sees it.
    example: &'a Node,
    /// `None` if all examples share it.
    batch: Option<&'a Node>,
    /// Whether it is a number that the mapped function has made. A random key like that draws anew for each example.
    is_fresh: bool,
}

/// `function` of each of `size` examples of `batches`. It is called once, on nodes that have no values.
pub(crate) fn map(size: usize, batches: &[Node], function: impl FnOnce(&[Node]) -> Vec<Node>) -> Vec<Node> {
    let examples: Vec<Node> = batches.iter().map(Node::placeholder_for_row).collect();
    let start = Node::fresh_id();
    let outputs = function(&examples);
    if size == 0 {
        return outputs
            .iter()
            .map(|output| Node::constant(0.0, &stacked(0, output.shape()), output.dtype()))
            .collect();
    }
    let (visits, roots) = walk(&outputs.iter().collect::<Vec<_>>(), |node, _| node.id() > start);
    let given = |node: &Node| examples.binary_search_by_key(&node.id(), Node::id).ok().map(|at| &batches[at]);
    let rewritten = rewrite(&visits, start, size, given);
    let batch = |(output, root): (&Node, usize)| {
        Operand { example: output, batch: rewritten[root].first(), is_fresh: false }.for_all(size)
    };
    outputs.iter().zip(roots).map(batch).collect()
}

/// The results of each visit for the whole batch, or none if all examples share it.
fn rewrite<'a>(
    visits: &[Visit],
    start: u64,
    size: usize,
    given: impl Fn(&Node) -> Option<&'a Node>,
) -> Vec<Results> {
    let mut rewritten: Vec<Results> = Vec::with_capacity(visits.len());
    let mut is_fresh: Vec<bool> = Vec::with_capacity(visits.len());
    // For each visit, an id below those of the nodes that it becomes.
    let mut starts = Vec::with_capacity(visits.len());
    // For each tuple, the indices of the results that are read.
    let mut used = FxHashMap::<usize, Vec<usize>>::default();
    for visit in visits {
        if let (&Op::Output(index), Some(tuple)) = (visit.node.op(), visit.inputs().next()) {
            used.entry(tuple).or_default().push(index);
        }
    }
    for (visit, site) in visits.iter().zip(sites(visits)) {
        let node = &visit.node;
        starts.push(Node::fresh_id());
        let operand = |at: usize| Operand {
            example: &visits[at].node,
            batch: rewritten[at].first(),
            is_fresh: is_fresh[at],
        };
        let operands: SmallVec<[Operand; 4]> = visit.inputs().map(operand).collect();
        let varies =
            operands.iter().any(|operand| operand.batch.is_some()) || rules::draws_anew(node, &operands);
        let results = match (node.op(), node.arg()) {
            _ if !varies => given(node).into_iter().cloned().collect(),
            (&Op::Output(index), _) => smallvec![rewritten[visit.inputs[0] as usize][index].clone()],
            (Op::Recompute, Some(mark)) => {
                let first = visits.partition_point(|visit| visit.node.id() < mark.bits());
                smallvec![Node::with_argument(
                    Op::Recompute,
                    &[&operands[0].for_all(size)],
                    Arg::Bits(starts[first])
                )]
            }
            (Op::ForLoop(_), _) => for_loop::batched(node, &operands, size, &used[&rewritten.len()]),
            _ => rules::of(node, &operands, size),
        };
        let passes_on = node.op().is_identity() && operands.first().is_some_and(|operand| operand.is_fresh);
        let is_new_number = node.id() > start && matches!(node.op(), Op::Scalar | Op::Iota);
        drop(operands);
        results.iter().for_each(|result| result.note_site(site));
        is_fresh.push(passes_on || is_new_number);
        rewritten.push(results);
    }
    rewritten
}

/// `shape` with an axis of `size` in front.
fn stacked(size: usize, shape: &[usize]) -> Dims {
    [size].into_iter().chain(shape.iter().copied()).collect()
}

impl Operand<'_> {
    /// With the batch's axis, along which a shared one repeats.
    fn for_all(self, size: usize) -> Node {
        self.batch.cloned().unwrap_or_else(|| self.example.expand(&stacked(size, self.example.shape())))
    }

    /// In a shape that broadcasts against a batch of examples with `rank` axes.
    fn aligned(self, rank: usize) -> Node {
        let missing = vec![1; rank - self.example.rank()];
        self.batch.map_or_else(|| self.example.clone(), |batch| batch.regroup(1..1, &missing))
    }
}
