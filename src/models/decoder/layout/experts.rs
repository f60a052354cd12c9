//! The experts of a layer are three stacks here, with each expert's matrix below the last one's. Files have them in three ways:
//!
//! | | Gates and up projections | Down projections |
//! |---|---|---|
//! | apart | `experts.0.gate_proj.weight` and so on | `experts.0.down_proj.weight` |
//! | fused | `experts.gate_up_proj`, `[experts, gate's rows and then up's, columns]` | `experts.down_proj` |
//! | gpt-oss | the same transposed, with the rows of gate and up in turn; in MXFP4 as `_blocks` and `_scales`, not transposed | likewise |

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::io::{Entry, NamedTensors, TensorFile};
use crate::models::ModelFiles;
use crate::models::fields::Fields;
use crate::shape::Any;
use crate::{DType, DynTensor};

const EXPERTS: &str = ".experts.";
const STACKS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// For the matrix of one expert: the name of the stack, and its place in that.
fn stack_of(name: &str) -> Option<(String, usize)> {
    let (layer, rest) = name.split_once(EXPERTS)?;
    let (expert, matrix) = rest.split_once('.')?;
    Some((format!("{layer}{EXPERTS}{matrix}"), expert.parse().ok()?))
}

/// The stacks of the gates and of the up projections in `[experts, rows, columns]`.
pub(in crate::models) fn gate_and_up(entry: &Entry, is_interleaved: bool) -> Option<[Entry; 2]> {
    let &[experts, rows, _] = entry.sizes() else { return None };
    let (all, half) = (entry.clone().flattened(), rows / 2);
    let part = |side: usize| {
        all.selected(experts * half, move |row| {
            if is_interleaved { 2 * row + side } else { row / half * rows + side * half + row % half }
        })
    };
    (rows.is_multiple_of(2) && all.sizes().len() == 2).then(|| [part(0), part(1)])
}

/// The stacks in a tensor of all experts. Any other tensor stays as it is.
fn unfused(entry: &Entry, file: &TensorFile, is_gpt_oss: bool) -> Result<Vec<Entry>> {
    let unchanged = || Ok(vec![entry.clone()]);
    let Some((layer, name)) = entry.name().split_once(EXPERTS) else { return unchanged() };
    let (matrix, form) = name.split_at(name.find("_proj").map_or(0, |at| at + "_proj".len()));
    let sibling = |form: &str| format!("{layer}{EXPERTS}{matrix}{form}");
    let (all, role) = match (form, entry.sizes()) {
        ("", [_, _, _]) if is_gpt_oss => (entry.with_matrices_transposed(), "weight"),
        ("", [_, _, _]) => (entry.clone(), "weight"),
        ("_blocks", _) => (entry.with_mxfp4_scales(file.required(&sibling("_scales"))?)?, "weight"),
        ("_scales", _) if file.entry(&sibling("_blocks")).is_some() => return Ok(Vec::new()),
        ("_bias", &[experts, rows]) => (entry.reshaped(&[experts, rows, 1])?, "bias"),
        _ => return unchanged(),
    };
    let stacks = match (matrix, gate_and_up(&all, is_gpt_oss)) {
        ("gate_up_proj", Some([gate, up])) => vec![(STACKS[0], gate), (STACKS[1], up)],
        ("down_proj", _) => vec![(STACKS[2], all.flattened())],
        _ => return unchanged(),
    };
    let mut entries = Vec::new();
    for (matrix, mut stack) in stacks {
        if role == "bias" {
            let experts = entry.sizes()[0];
            stack = stack.reshaped(&[experts, stack.sizes()[0] / experts.max(1)])?;
        }
        entries.push(stack.named(format!("{layer}{EXPERTS}{matrix}.{role}")));
    }
    Ok(entries)
}

/// `file`, which is for the model of `files`, with all experts in stacks.
pub(in crate::models) fn stacked(file: &TensorFile, files: &ModelFiles) -> Result<TensorFile> {
    let is_gpt_oss = files.is_of("gpt_oss");
    let mut entries = Vec::new();
    let mut stacks = BTreeMap::<String, BTreeMap<usize, Entry>>::new();
    for entry in file.entries() {
        match stack_of(entry.name()) {
            Some((stack, expert)) => {
                stacks.entry(stack).or_default().insert(expert, entry.clone());
            }
            None => entries.extend(unfused(entry, file, is_gpt_oss)?),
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

/// The path of the layer, if `name` is one of its stacks of experts, or their biases.
pub(in crate::models) fn mixture_of(name: &str) -> Option<&str> {
    let (layer, rest) = name.rsplit_once(EXPERTS)?;
    let (matrix, role) = rest.split_once('.')?;
    (STACKS.contains(&matrix) && matches!(role, "weight" | "bias")).then_some(layer)
}

/// Adds the experts of the layer at `path` in `ours` to `theirs`, as a running model of transformers holds them.
pub(in crate::models) fn add_fused(
    theirs: &mut NamedTensors,
    path: &str,
    ours: &NamedTensors,
    files: &ModelFiles,
) -> Result<()> {
    let stacks =
        |role: &str| STACKS.map(|matrix| ours.get::<Any, f32>(&format!("{path}{EXPERTS}{matrix}.{role}")));
    let [gate, up, down] = stacks("weight");
    let (gate, up, down) = (gate?, up?, down?);
    let (width, hidden) = (gate.size::<-1>().get(), down.size::<-1>().get());
    let experts = gate.size::<0>().get() / hidden.max(1);
    let side_by_side = |[gate, up]: [&DynTensor; 2], part: [usize; 2]| {
        DynTensor::try_cat(&[&gate.try_reshape(&part)?, &up.try_reshape(&part)?], 1)
    };
    let is_gpt_oss = files.is_of("gpt_oss");
    let part = if is_gpt_oss { [experts * hidden, width] } else { [experts, hidden * width] };
    let mut matrices = [
        side_by_side([&gate, &up], part)?.try_reshape(&[experts, 2 * hidden, width])?,
        down.try_reshape(&[experts, width, hidden])?,
    ];
    if is_gpt_oss {
        matrices = matrices.map(|matrix| matrix.transpose::<1, 2>());
    }
    // They keep their type if they share one.
    let is_matrix = |name: &str| mixture_of(name) == Some(path) && name.ends_with("weight");
    let types: Vec<DType> =
        ours.list().filter(|(name, ..)| is_matrix(name)).map(|(.., dtype)| dtype).collect();
    let dtype = if types.iter().all(|&dtype| dtype == types[0]) { types[0] } else { DType::F32 };
    for (name, matrix) in ["gate_up_proj", "down_proj"].into_iter().zip(matrices) {
        theirs.push(format!("{path}{EXPERTS}{name}"), matrix.node().cast(dtype));
    }
    if let [Ok(gate), Ok(up), Ok(down)] = stacks("bias") {
        let gate_up =
            side_by_side([&gate, &up], [experts * hidden, 1])?.try_reshape(&[experts, 2 * hidden])?;
        theirs.push(format!("{path}{EXPERTS}gate_up_proj_bias"), gate_up.node().clone());
        theirs.push(format!("{path}{EXPERTS}down_proj_bias"), down.node().clone());
    }
    Ok(())
}

/// With the stacks in the form in which the family of `files` is published.
pub(super) fn as_theirs(tensors: NamedTensors, files: &ModelFiles) -> Result<NamedTensors> {
    let family = files.config().or("model_type", String::new()).unwrap_or_default();
    if !["gpt_oss", "gemma4", "qwen3_5"].iter().any(|fused| family.starts_with(fused)) {
        return apart(tensors);
    }
    let mut theirs = tensors.clone().renamed(|name| mixture_of(name).is_none().then(|| name.to_owned()));
    for path in tensors.list().filter_map(|(name, ..)| mixture_of(name)).collect::<BTreeSet<_>>() {
        add_fused(&mut theirs, path, &tensors, files)?;
    }
    Ok(theirs)
}

/// Cuts the stacks apart. A layer's router tells how many experts it has.
fn apart(tensors: NamedTensors) -> Result<NamedTensors> {
    let mut experts = BTreeMap::new();
    for (name, sizes, _) in tensors.list() {
        if let (Some(layer), &[count, _]) = (name.strip_suffix(".gate.weight"), sizes) {
            experts.insert(layer.to_owned(), count);
        }
    }
    tensors.chunked(|name| {
        let (layer, matrix) = name.split_once(EXPERTS).filter(|_| name.ends_with(".weight"))?;
        Some((0..*experts.get(layer)?).map(|expert| format!("{layer}{EXPERTS}{expert}.{matrix}")).collect())
    })
}
