//! Averaging gradients, in a few large buckets.

use std::cell::OnceCell;
use std::ops::Range;

use super::link::{Call, Link};
use crate::backend::{Array, Collective, Device};
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::DType;
use crate::memory::try_zeros;
use crate::module::{Grads, NamedParam};

/// In elements. A message of 32 MB takes far longer to send than to start, and bounds the memory that MPI needs.
const BUCKET: usize = 8 << 20;

/// Consecutive tensors that fill a bucket, or one that is larger.
fn buckets(tensors: &[Node]) -> Vec<Range<usize>> {
    let (mut buckets, mut filled) = (Vec::<Range<usize>>::new(), 0);
    for (at, tensor) in tensors.iter().enumerate() {
        filled += tensor.len();
        match buckets.last_mut() {
            Some(last) if filled <= BUCKET => last.end += 1,
            _ => {
                buckets.push(at..at + 1);
                filled = tensor.len();
            }
        }
    }
    buckets
}

pub(super) fn average(
    link: &Link,
    collective: &OnceCell<Option<Collective>>,
    named: &[NamedParam],
    mut grads: Grads,
    examples: usize,
) -> Result<Grads> {
    // Every trained parameter takes part, since another rank's loss may depend on one that this one's does not.
    let (mut places, mut terms, mut is_present) = (Vec::new(), Vec::new(), Vec::new());
    let mut params = named.iter().filter(|named| !named.is_buffer).map(|named| &named.slot);
    for (at, entry) in grads.entries.iter_mut().enumerate() {
        let slot = params.next().filter(|slot| slot.id == entry.slot);
        entry.check(slot.map(|slot| slot.node().id()))?;
        if let Some(slot) = slot.filter(|slot| !slot.is_frozen()) {
            let gradient = entry.gradient.take().filter(|_| examples > 0);
            is_present.push(f32::from(gradient.is_some()));
            terms.push(gradient.unwrap_or_else(|| slot.node().zeros_like()));
            places.push(at);
        }
    }
    // The mean of no examples is NaN, which no weight of 0 would take out.
    terms.extend(
        grads
            .blends
            .iter()
            .map(|blend| if examples > 0 { blend.toward.clone() } else { blend.toward.zeros_like() }),
    );
    let device = named
        .iter()
        .map(|named| named.slot.node())
        .chain(grads.losses.clone())
        .find_map(|node| node.device());

    let ranges = buckets(&terms);
    let pack = |range: &Range<usize>| {
        let weighted =
            |term: &Node| term.mul(term.number(examples as f64)).cast(DType::F32).reshape(&[term.len()]);
        let pieces: Vec<Node> = terms[range.clone()].iter().map(weighted).collect();
        Node::concat(&pieces.iter().collect::<Vec<_>>(), 0)
    };
    let packed: Vec<Node> = ranges.iter().map(pack).collect();
    // Whatever still held a gradient would make the plan keep it beside its bucket.
    let shapes: Vec<Node> = terms.into_iter().map(|term| term.zeros_like()).collect();
    grads.blends.iter_mut().for_each(|blend| blend.toward = blend.toward.zeros_like());
    let losses: Vec<Node> = grads.losses.drain(..).filter(|_| examples > 0).collect();
    graph::evaluate(&losses.iter().chain(&packed).collect::<Vec<_>>())?;

    let buffers =
        grads.blends.iter().filter_map(|blend| named.iter().position(|named| named.slot.id == blend.slot));
    let layout = shapes.iter().map(Node::len).chain(places.iter().copied()).chain(buffers);
    let layout: Vec<u8> = layout.flat_map(|number| (number as u64).to_le_bytes()).collect();
    link.exchange(Call::Average, [examples as u64, crc32fast::hash(&layout).into()], |all| {
        if let Some(other) = all.iter().position(|theirs| theirs[1] != all[0][1]) {
            return Err(Error::cluster(format!(
                "rank {other} trains other tensors than rank 0, or updates other buffers"
            )));
        }
        let total: u64 = all.iter().map(|[examples, _]| examples).sum();
        Error::check_setting("the number of examples on all ranks", total as f64, total > 0, "at least 1")?;
        let mut presences = vec![0.0; is_present.len()];
        link.transport.sum(&is_present, &mut presences);
        let collective = collective.get_or_init(|| connect(link, device.unwrap_or_default()));

        let mut means = Vec::new();
        for (range, bucket) in ranges.into_iter().zip(packed) {
            let sums = sum(link, collective.as_ref(), &bucket, device.unwrap_or_default())?;
            let (sums, mut start) = (Node::from_array(sums, device), 0);
            for like in &shapes[range] {
                let sum = sums.narrow(0, start, like.len()).reshape(like.shape()).cast(like.dtype());
                means.push(sum.div(sum.number(total as f64)));
                start += like.len();
            }
        }
        let mut means = means.into_iter();
        for ((at, presence), mean) in places.into_iter().zip(presences).zip(means.by_ref()) {
            grads.entries[at].gradient = (presence > 0.0).then_some(mean);
        }
        grads.blends.iter_mut().zip(means).for_each(|(blend, mean)| blend.toward = mean);
        Ok(grads)
    })
}

fn sum(link: &Link, collective: Option<&Collective>, bucket: &Node, device: Device) -> Result<Array> {
    if let Some(collective) = collective.filter(|_| bucket.len() > 0) {
        let sums = bucket.resident().and_then(|terms| collective.sum(terms));
        return Ok(link.or_abort(sums.and_then(|sums| device.hold(sums))));
    }
    let buffers = bucket.array().and_then(|terms| Ok((terms, try_zeros(bucket.len())?)));
    let (terms, mut sums) = link.on_all_ranks(buffers)?;
    link.transport.sum(&link.or_abort(terms.dense::<f32>()), &mut sums);
    Ok(link.or_abort(device.hold(Array::from_vec(sums, bucket.shape()))))
}

/// Only if every rank can. NCCL refuses two ranks on one GPU, and then the sums go through MPI.
fn connect(link: &Link, device: Device) -> Option<Collective> {
    let all_have = |has: bool| link.transport.gather(&[has.into()]).iter().all(|&has| has == 1);
    if !all_have(Collective::is_possible(device)) {
        return None;
    }
    let name = link.bytes_of(0, Collective::NAME_BYTES, || link.or_abort(Collective::new_name()));
    let joined = Collective::join(device, &name, link.transport.rank(), link.transport.ranks());
    if let Err(error) = &joined {
        log::warn!("{error}, so gradients are summed on the host; do two ranks share a GPU?");
    }
    if all_have(joined.is_ok()) { joined.ok() } else { None }
}
