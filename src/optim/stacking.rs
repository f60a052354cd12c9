//! Turns the matmuls of a rule, for parameters of one shape, into batched ones.
//!
//! A rule such as Muon multiplies each gradient many times. One by one, those products would be most of a step's launches.
//! Only the work from the first product to the last is stacked, so that weights and state are still updated in place.

use super::rule_graph::{Listing, RuleGraph};
use crate::batching;
use crate::graph::Node;
use crate::ir::Op;

/// The elements of one stack. A GPU gains from fewer launches, and a CPU only while a stack stays in its cache.
const MAX_ON_A_GPU: usize = 1 << 25;
const MAX_ON_A_CPU: usize = 1 << 17;

/// `graphs` are those of one rule, on parameters of one shape and with the same settings.
pub(super) fn stack_matmuls(graphs: &mut [&mut RuleGraph]) {
    let [first, _, ..] = graphs else { return };
    let model = first.listing();
    let Some(is_stacked) = stacked_nodes(&model) else { return };
    let weights = &model.nodes[0];
    let shares_launches = model.nodes[1].device().unwrap_or_default().target().shares_launches;
    let max_elements = if shares_launches { MAX_ON_A_GPU } else { MAX_ON_A_CPU };
    let per_stack = (max_elements / weights.len().max(1)).max(1);

    let structure = model.structure();
    let mut alike = Vec::new();
    for graph in graphs {
        let listing = graph.listing();
        if listing.structure() == structure && listing.bits().eq(model.bits()) {
            alike.push((graph, listing));
        }
    }
    for members in alike.chunks_mut(per_stack).filter(|members| members.len() > 1) {
        let listings: Vec<&Listing> = members.iter().map(|(_, listing)| listing).collect();
        let stacks = stacked(&listings, &is_stacked);
        for (row, (graph, listing)) in members.iter_mut().enumerate() {
            graph.outputs = outputs_from(listing, &stacks, row);
        }
    }
}

/// For each node, whether it lies on the way from a matmul to a matmul. `None` if there is nothing to stack.
fn stacked_nodes(listing: &Listing) -> Option<Vec<bool>> {
    let Listing { nodes, operands, .. } = listing;
    let is_matmul = |at: usize| matches!(nodes[at].op(), Op::Matmul(_)) && !operands[at].is_empty();
    // What a rule has read has been computed already.
    let is_unfit =
        |at: usize| !operands[at].is_empty() && (nodes[at].op().is_tuple() || nodes[at].is_evaluated());
    if !(0..nodes.len()).any(is_matmul) || (0..nodes.len()).any(is_unfit) {
        return None;
    }
    let mut follows = vec![false; nodes.len()];
    for at in 0..nodes.len() {
        follows[at] = is_matmul(at) || operands[at].iter().any(|&operand| follows[operand]);
    }
    let mut is_stacked = vec![false; nodes.len()];
    let mut precedes = vec![false; nodes.len()];
    let mut has_stacked_reader = vec![false; nodes.len()];
    let mut has_other_reader = vec![false; nodes.len()];
    listing.outputs.iter().for_each(|&output| has_other_reader[output] = true);
    for at in (0..nodes.len()).rev() {
        precedes[at] |= is_matmul(at);
        is_stacked[at] = precedes[at] && follows[at];
        for &operand in &operands[at] {
            precedes[operand] |= precedes[at];
            has_stacked_reader[operand] |= is_stacked[at];
            has_other_reader[operand] |= !is_stacked[at];
        }
    }
    // A transpose or a multiple of what is stacked anyway needs no stack of its own.
    let differs = differing(listing);
    for at in (listing.inputs..nodes.len()).filter(|&at| differs[at] && !has_other_reader[at]) {
        is_stacked[at] |=
            operands[at].iter().all(|&operand| has_stacked_reader[operand] || !differs[operand]);
    }
    Some(is_stacked)
}

/// For each node, whether it depends on the parameter.
fn differing(Listing { operands, inputs, .. }: &Listing) -> Vec<bool> {
    let mut differs = vec![true; *inputs];
    for operands in &operands[*inputs..] {
        differs.push(operands.iter().any(|&operand| differs[operand]));
    }
    differs
}

/// The value of each stacked node for all members, with one of them in each row.
fn stacked(members: &[&Listing], is_stacked: &[bool]) -> Vec<Option<Node>> {
    let Listing { nodes, operands, .. } = members[0];
    let differs = differing(members[0]);
    let inner: Vec<usize> = (0..nodes.len()).filter(|&at| is_stacked[at]).collect();
    let mut entries: Vec<usize> = inner.iter().flat_map(|&at| &operands[at]).copied().collect();
    entries.retain(|&at| differs[at] && !is_stacked[at]);
    entries.sort_unstable();
    entries.dedup();

    let stack = |&at: &usize| {
        let rows: Vec<Node> = members.iter().map(|member| member.nodes[at].unsqueeze(0)).collect();
        Node::concat(&rows.iter().collect::<Vec<_>>(), 0)
    };
    let results = batching::map(members.len(), &entries.iter().map(stack).collect::<Vec<_>>(), |examples| {
        let mut copies = nodes.clone();
        for (&at, example) in entries.iter().zip(examples) {
            copies[at] = example.clone();
        }
        for &at in &inner {
            copies[at] =
                nodes[at].rebuilt_on(&operands[at].iter().map(|&at| &copies[at]).collect::<Vec<_>>());
        }
        inner.iter().map(|&at| copies[at].clone()).collect()
    });
    let mut stacks = vec![None; nodes.len()];
    for (at, result) in inner.into_iter().zip(results) {
        stacks[at] = Some(result);
    }
    stacks
}

/// The outputs of one member, built on its `row` of the stacks.
fn outputs_from(listing: &Listing, stacks: &[Option<Node>], row: usize) -> Vec<Node> {
    let mut nodes = listing.nodes.clone();
    let mut is_new = vec![false; nodes.len()];
    for (at, operands) in listing.operands.iter().enumerate() {
        if let Some(stack) = &stacks[at] {
            nodes[at] = stack.fixed_narrow(0, row, 1).squeeze(&[0]);
            is_new[at] = true;
        } else if operands.iter().any(|&operand| is_new[operand]) {
            nodes[at] = nodes[at].rebuilt_on(&operands.iter().map(|&at| &nodes[at]).collect::<Vec<_>>());
            is_new[at] = true;
        }
    }
    // A view would keep its whole stack alive.
    let output = |&at: &usize| match nodes[at].op() {
        Op::View(_) if is_new[at] => nodes[at].copied(),
        _ => nodes[at].clone(),
    };
    listing.outputs.iter().map(output).collect()
}
