//! Making all ranks' models one.

use super::link::{Call, Link};
use crate::backend::{Array, ByteOrder, Bytes, InstructionSet};
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::memory::{try_with_capacity, try_zeros};
use crate::module::{NamedParam, Precision};
use crate::tensor::Rng;
use crate::train::checkpoint::Parts;

/// A line for each tensor and each stream: its name, a tab, and what it is.
fn describe(parts: &Parts) -> String {
    let tensor = |NamedParam { paths, slot, is_buffer }: &NamedParam| {
        let role = if *is_buffer {
            "a buffer"
        } else if slot.is_frozen() {
            "frozen"
        } else {
            "trained"
        };
        format!(
            "{}\t{} {:?}, {role}\n",
            paths[0].escape_debug(),
            Precision::of(&slot.weights()),
            slot.shape()
        )
    };
    let streams = parts.streams.iter().map(|(name, _)| format!("{}\ta random stream\n", name.escape_debug()));
    parts.named.iter().map(tensor).chain(streams).collect()
}

fn differences(first: &str, other: &str, rank: usize) -> String {
    let [first, other] =
        [first, other].map(|text| text.lines().filter_map(|line| line.split_once('\t')).collect::<Vec<_>>());
    let find = |name: &str, among: &[(&str, &str)]| {
        among.iter().find(|(own, _)| *own == name).map_or("absent", |(_, what)| what).to_owned()
    };
    let names = first.iter().chain(other.iter().filter(|(name, _)| first.iter().all(|(own, _)| own != name)));
    let mismatch = |&(name, _): &(&str, &str)| {
        let (ours, theirs) = (find(name, &first), find(name, &other));
        (ours != theirs).then(|| format!("`{name}` is {ours} on rank 0, but {theirs} on rank {rank}"))
    };
    let mismatches: Vec<String> = names.filter_map(mismatch).collect();
    match &mismatches[..] {
        [] => format!("rank {rank} has its tensors in another order than rank 0"),
        [only] => only.clone(),
        [first, more @ ..] => format!("{first}; and {} more", more.len()),
    }
}

fn to_bytes(node: &Node, len: usize) -> Result<Vec<u8>> {
    let mut bytes = try_with_capacity(len)?;
    // A vector takes any bytes, so only the dense copy of a view can fail.
    node.array()?.write_to(&mut bytes).map_err(|_| Error::out_of_memory(len))?;
    Ok(bytes)
}

/// Compares the trained weights of the ranks that have the same kind of processor. Those of others may round differently.
pub(super) fn require_same_weights(link: &Link, named: &[NamedParam]) -> Result<()> {
    let trained = named.iter().filter(|named| !named.is_buffer && !named.slot.is_frozen());
    let nodes: Vec<Node> = trained.map(|named| named.slot.node()).collect();
    graph::evaluate(&nodes.iter().collect::<Vec<_>>())?;
    let mut checksum = crc32fast::Hasher::new();
    for node in &nodes {
        checksum.update(&to_bytes(node, node.len() * node.dtype().size())?);
    }
    let is_on_a_gpu = nodes.iter().filter_map(Node::device).any(|device| device.target().has_own_memory);
    let sets = InstructionSet::ALL.iter().fold(0, |sets, set| sets << 1 | u64::from(set.is_available()));
    let kind = if is_on_a_gpu { u64::MAX } else { sets };
    link.exchange(Call::CompareWeights, [kind, checksum.finalize().into()], |all| {
        for (rank, [kind, checksum]) in all.iter().enumerate() {
            let first = all.iter().position(|theirs| theirs[0] == *kind).unwrap_or(rank);
            if all[first][1] != *checksum {
                return Err(Error::cluster(format!(
                    "rank {rank} has other weights than rank {first}; all ranks must `broadcast` the model first, and \
                     have optimizers with the same settings"
                )));
            }
        }
        Ok(())
    })
}

pub(super) fn broadcast(link: &Link, parts: &Parts) -> Result<()> {
    let rank = link.transport.rank();
    let nodes: Vec<Node> = parts.named.iter().map(|named| named.slot.node()).collect();
    if rank == 0 {
        graph::evaluate(&nodes.iter().collect::<Vec<_>>())?;
    }
    link.require_same(Call::Broadcast, &describe(parts), |first, other, rank| {
        format!("the ranks' models differ: {}", differences(first, other, rank))
    })?;
    for (named, node) in parts.named.iter().zip(nodes) {
        let len = node.len() * node.dtype().size();
        let mut bytes = link.on_all_ranks(if rank == 0 { to_bytes(&node, len) } else { try_zeros(len) })?;
        link.transport.broadcast(0, &mut bytes);
        // Weights that are written no longer count as the base model's, and would be saved with its adapters.
        let is_same_base = || named.slot.base_id().is_some() && link.or_abort(to_bytes(&node, len)) == bytes;
        if rank > 0 && !is_same_base() {
            let array =
                Array::from_bytes(&Bytes::new(bytes), ByteOrder::Little, node.dtype(), node.shape(), false);
            let weights =
                link.or_abort(array.and_then(|array| named.slot.placed(&Node::from_array(array, None))));
            *named.slot.lock() = weights;
        }
    }
    for (_, stream) in &parts.streams {
        // Rank 0 keeps its stream, which is the one that checkpoints hold, so a resumed run derives the same others.
        let [seed, draws] =
            link.transport.gather(&stream.state())[..2].try_into().expect("there is a rank 0");
        stream.set_state([
            if rank == 0 { seed } else { Rng::new(!seed).skipped(rank as u64).next_u64() },
            draws,
        ]);
    }
    Ok(())
}
