//! Where the files of a decoder differ from its parameters: they hold each expert's matrices apart, or the gates
//! and the up projections of all experts in one tensor.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::models::tied::with_prefix;

const EXPERTS: &str = ".experts.";

/// For the matrix of one expert: the name of the stack, and its place in that.
fn stack_of(name: &str) -> Option<(String, usize)> {
    let (layer, rest) = name.split_once(EXPERTS)?;
    let (expert, matrix) = rest.split_once('.')?;
    Some((format!("{layer}{EXPERTS}{matrix}"), expert.parse().ok()?))
}

/// For the tensor `[experts, rows, columns]` of all experts: its stack, or the two that it holds.
pub(in crate::models) fn unfused(entry: &Entry) -> Option<Vec<Entry>> {
    let (layer, matrix) = entry.name().split_once(EXPERTS)?;
    let &[experts, rows, _] = entry.sizes() else { return None };
    let name = |matrix| format!("{layer}{EXPERTS}{matrix}.weight");
    let all = entry.clone().flattened();
    match matrix {
        "down_proj" => Some(vec![all.named(name(matrix))]),
        "gate_up_proj" if rows.is_multiple_of(2) && all.sizes().len() == 2 => {
            // Each expert has its gate's rows first.
            let half = rows / 2;
            let part =
                |start| all.selected(experts * half, move |row| row / half * rows + start + row % half);
            Some(vec![part(0).named(name("gate_proj")), part(half).named(name("up_proj"))])
        }
        _ => None,
    }
}

pub(super) fn as_ours(file: TensorFile) -> Result<TensorFile> {
    let file = with_prefix(&file, "model.", &["embed_tokens.", "layers.", "norm."])?;
    let mut entries = Vec::new();
    let mut stacks = BTreeMap::<String, BTreeMap<usize, Entry>>::new();
    // Older files hold the rotary frequencies, which follow from the config.
    for entry in file.entries().iter().filter(|entry| !entry.name().ends_with(".inv_freq")) {
        match stack_of(entry.name()) {
            Some((stack, expert)) => {
                stacks.entry(stack).or_default().insert(expert, entry.clone());
            }
            None => entries.extend(unfused(entry).unwrap_or_else(|| vec![entry.clone()])),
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
pub(in crate::models) fn as_theirs(tensors: NamedTensors) -> Result<NamedTensors> {
    let mut experts = BTreeMap::new();
    for (name, sizes, _) in tensors.list() {
        if let (Some(layer), &[count, _]) = (name.strip_suffix(".gate.weight"), sizes) {
            experts.insert(layer.to_owned(), count);
        }
    }
    tensors.chunked(|name| {
        let (layer, matrix) = name.split_once(EXPERTS)?;
        Some((0..*experts.get(layer)?).map(|expert| format!("{layer}{EXPERTS}{expert}.{matrix}")).collect())
    })
}
