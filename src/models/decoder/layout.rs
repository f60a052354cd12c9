//! Where the files of a decoder differ from its parameters: they hold each expert's matrices apart.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::graph::Node;
use crate::io::{Entry, TensorFile};

const EXPERTS: &str = ".experts.";

/// For the matrix of one expert: the name of the stack, and its place in that.
fn stack_of(name: &str) -> Option<(String, usize)> {
    let (layer, rest) = name.split_once(EXPERTS)?;
    let (expert, matrix) = rest.split_once('.')?;
    Some((format!("{layer}{EXPERTS}{matrix}"), expert.parse().ok()?))
}

pub(super) fn as_ours(file: TensorFile) -> Result<TensorFile> {
    let mut entries = Vec::new();
    let mut stacks = BTreeMap::<String, BTreeMap<usize, Entry>>::new();
    // Older files hold the rotary frequencies, which follow from the config.
    for entry in file.entries().iter().filter(|entry| !entry.name().ends_with(".inv_freq")) {
        match stack_of(entry.name()) {
            Some((stack, expert)) => _ = stacks.entry(stack).or_default().insert(expert, entry.clone()),
            None => entries.push(entry.clone()),
        }
    }
    for (name, experts) in stacks {
        if let Some((missing, (_, next))) =
            experts.iter().enumerate().find(|(place, (expert, _))| place != *expert)
        {
            return Err(next.error(format_args!("has no expert {missing} before it")));
        }
        entries.push(Entry::stacked(experts.into_values().collect())?.named(name));
    }
    file.with_entries(entries)
}

/// Cuts the stacks apart. A layer's router tells how many experts it has.
pub(in crate::models) fn as_theirs(tensors: Vec<(String, Node)>) -> Vec<(String, Node)> {
    let routers: BTreeMap<String, usize> = tensors
        .iter()
        .filter_map(|(name, node)| Some((name.strip_suffix(".gate.weight")?.to_owned(), node.shape()[0])))
        .collect();
    let parts = |(name, node): (String, Node)| match name.split_once(EXPERTS) {
        Some((layer, matrix)) if routers.contains_key(layer) => {
            let rows = node.shape()[0] / routers[layer];
            let part =
                |expert| (format!("{layer}{EXPERTS}{expert}.{matrix}"), node.narrow(0, expert * rows, rows));
            (0..routers[layer]).map(part).collect()
        }
        _ => vec![(name, node)],
    };
    tensors.into_iter().flat_map(parts).collect()
}
