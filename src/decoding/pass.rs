//! The inputs of one pass: how the host writes them, and how the model's graph reads them.
//!
//! Apart from the tokens they are one vector of u32, so a GPU gets them in one copy.

use std::ops::Range;
use std::panic::Location;

use super::model::last_hidden_states;
use super::paged_cache::Layer;
use super::scheduler::Pass;
use super::sequence::Sequence;
use super::{HiddenStates, LanguageModel, Tokens};
use crate::DynTensor;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Dims;
use crate::memory::try_zeros;
use crate::module::as_if_evaluating;
use crate::nn::{Cache, KvCache, PageMap, Positions, State};
use crate::tensor::{on_no_device, raw, shape_error};

/// The tokens, the vector, and the states of each row of the batch, one row after another.
pub(super) type Inputs = (Tokens, DynTensor<u32>, Vec<DynTensor>);
/// A row for each of the batch, and the new states. The rows are logits if the pass `has_head`, and otherwise the last hidden
/// states, with the wanted ones first.
pub(super) type Outputs = (DynTensor, Vec<DynTensor>);

/// A token of a pass after which the logits are wanted: the last of a sequence, or any of one that is being scored.
pub(super) struct Wanted {
    pub sequence: usize,
    pub position: usize,
    /// Of the pass's result.
    pub row: usize,
}

/// Where the parts of the vector lie.
struct Fields {
    /// For each token.
    positions: Range<usize>,
    /// For each row of the batch: the length of its whole sequence, and its row of the block tables.
    totals: Range<usize>,
    sequences: Range<usize>,
    /// The rows of the batch, in the order in which they are given back.
    order: Range<usize>,
    groups: Vec<GroupFields>,
    len: usize,
}

/// As in a `PageMap`.
struct GroupFields {
    lengths: Range<usize>,
    slots: Range<usize>,
    table: Range<usize>,
    table_width: usize,
}

impl Fields {
    fn new([batch, len]: [usize; 2], table_widths: &[usize]) -> Self {
        let mut end = 0;
        let mut next = |count: usize| {
            end += count;
            end - count..end
        };
        let (positions, totals, sequences, order) =
            (next(batch * len), next(batch), next(batch), next(batch));
        let mut groups = Vec::new();
        for &table_width in table_widths {
            groups.push(GroupFields {
                lengths: next(batch),
                slots: next(batch * len),
                table: next(batch * table_width),
                table_width,
            });
        }
        Self { positions, totals, sequences, order, groups, len: end }
    }
}

/// What all passes of a model share while its cache keeps its size.
#[derive(Clone)]
pub(super) struct PassLayout {
    pub layers: Vec<Layer>,
    pub table_widths: Vec<usize>,
    /// Each state's number in the model, and its shape for one sequence.
    pub states: Vec<(usize, Dims)>,
    pub vocabulary: usize,
    pub max_rows_with_head: usize,
}

impl PassLayout {
    pub fn has_head(&self, [batch, len]: [usize; 2]) -> bool {
        len == 1 && batch <= self.max_rows_with_head
    }

    /// The sequences have their pages for the new tokens.
    pub fn inputs(&self, pass: &Pass, sequences: &[&mut Sequence]) -> Result<(Inputs, Vec<Wanted>)> {
        let fields = Fields::new([pass.batch, pass.len], &self.table_widths);
        let mut tokens = vec![0; pass.batch * pass.len];
        let mut numbers = try_zeros::<u32>(fields.len)?;
        for group in &fields.groups {
            numbers[group.slots.clone()].fill(u32::MAX);
        }
        let mut wanted = Vec::new();
        let mut states = Vec::new();
        let mut next =
            if pass.len > 1 { pass.len - pass.parts.first().map_or(0, |&(_, count)| count) } else { 0 };
        for (part, &(at, count)) in pass.parts.iter().enumerate() {
            let sequence = &sequences[at];
            for position in sequence.read..sequence.read + count {
                let row = next / pass.len;
                tokens[next] = sequence.tokens[position];
                numbers[fields.positions.start + next] = position as u32;
                numbers[fields.totals.start + row] = sequence.tokens.len() as u32;
                numbers[fields.sequences.start + row] = part as u32;
                for (group, table) in fields.groups.iter().zip(&sequence.tables) {
                    numbers[group.slots.start + next] = table.slot(position);
                    numbers[group.lengths.start + row] = (position + 1 - table.start()) as u32;
                }
                if position + 1 == sequence.tokens.len() || sequence.scoring.is_some() {
                    numbers[fields.order.start + wanted.len()] = row as u32;
                    let row = if self.has_head([pass.batch, pass.len]) { row } else { wanted.len() };
                    wanted.push(Wanted { sequence: at, position, row });
                }
                next += 1;
            }
            for (group, table) in fields.groups.iter().zip(&sequence.tables) {
                let row = &mut numbers[group.table.start + part * group.table_width..][..group.table_width];
                debug_assert!(table.pages.len() <= row.len());
                row.iter_mut().zip(&table.pages).for_each(|(entry, page)| *entry = page.index);
            }
            states.extend(sequence.states.iter().cloned());
        }
        Ok((
            (on_no_device(tokens, &[pass.batch, pass.len]), on_no_device(numbers, &[fields.len]), states),
            wanted,
        ))
    }

    /// The graph of a pass. It replaces each of `stores` by itself with the new keys or values.
    ///
    /// With `is_in_range`, the indices are clamped to the ranges that they lie in anyway. A GPU then has none to check, and so the
    /// host need not wait for it.
    pub fn build(
        &self,
        model: &dyn LanguageModel,
        stores: &mut [State],
        (tokens, numbers, states): &Inputs,
        is_in_range: bool,
    ) -> Outputs {
        let sizes @ [batch, len] = [tokens.size::<0>().get(), tokens.size::<1>().get()];
        let fields = Fields::new(sizes, &self.table_widths);
        let field = |range: &Range<usize>| numbers.node().fixed_narrow(0, range.start, range.len());
        let map = |group: &GroupFields| PageMap {
            table: field(&group.table).reshape(&[batch, group.table_width]),
            sequences: field(&fields.sequences),
            lengths: field(&group.lengths),
            slots: field(&group.slots),
        };
        let maps: Vec<PageMap> = fields.groups.iter().map(map).collect();
        let mut cache = Cache::probing(sizes);
        for (layer, [keys, values]) in self.layers.iter().zip(stores.as_chunks().0) {
            let own = KvCache::in_session(
                sizes,
                layer.shape,
                [keys.0.clone(), values.0.clone()],
                maps[layer.group].clone(),
            );
            *cache.layer(layer.index).expect("it keeps its layers") = own;
        }
        self.stack_states(&mut cache, states, batch);

        let below = |indices: &Node, size: usize| match u32::try_from(size.saturating_sub(1)) {
            Ok(largest) if is_in_range => indices.min(f64::from(largest)),
            _ => indices.clone(),
        };
        let tokens = &Tokens::wrap(below(tokens.node(), self.vocabulary));
        let positions = Positions::of(
            below(&field(&fields.positions), model.context()).reshape(&[batch, len]),
            field(&fields.totals).unsqueeze(1),
        );
        let hidden = last_hidden_states(model, tokens, positions, &mut cache);
        let checked = self.check(&cache, &hidden, batch);
        if shape_error::report(checked).is_none() {
            return (hidden.into_dyn(), Vec::new());
        }
        for (layer, pair) in self.layers.iter().zip(stores.as_chunks_mut().0) {
            *pair = cache.layers[layer.index].clone().into_stores().expect("it was given some").map(State);
        }
        if self.has_head(sizes) {
            return (as_if_evaluating(|| model.head(&hidden)).into_dyn(), split_states(&cache, batch));
        }
        // Either way it is dense, so that the head has one plan for each number of rows.
        let order = below(&field(&fields.order), batch);
        let ordered = if batch > 1 {
            hidden.node().gather_rows(&order, Location::caller())
        } else {
            hidden.node().copied()
        };
        (DynTensor::wrap(ordered), split_states(&cache, batch))
    }

    /// Fails unless the model has used `cache` as it did for the probe.
    fn check(&self, cache: &Cache, hidden: &HiddenStates, batch: usize) -> Result<()> {
        let fail =
            |problem: std::fmt::Arguments| raw::fail("backbone", format_args!("in a session, {problem}"));
        let kept: Vec<usize> =
            (0..cache.states.len()).filter(|&index| cache.states[index].is_some()).collect();
        let has_new_layer = cache.layers.iter().any(|layer| layer.probed_shape().is_some());
        if has_new_layer || !kept.iter().eq(self.states.iter().map(|(index, _)| index)) {
            return fail(format_args!("every pass must use the same layers and states of its cache"));
        }
        for ((index, for_one), State(state)) in self.states.iter().zip(cache.states.iter().flatten()) {
            let (found, wanted) = (state.shape(), [&[batch], &for_one[1..]].concat());
            if found != wanted {
                return fail(format_args!(
                    "state {index} must be {wanted:?} for a batch of {batch}, since it is {for_one:?} after one token, but it is {found:?}"
                ));
            }
        }
        if hidden.node().shape()[..2] != [batch, 1] {
            return fail(format_args!("it must give hidden states for each of its {batch} rows of tokens"));
        }
        Ok(())
    }

    fn stack_states(&self, cache: &mut Cache, flat: &[DynTensor], batch: usize) {
        for (at, (index, shape)) in self.states.iter().enumerate() {
            let rows: Vec<Node> = flat
                .iter()
                .skip(at)
                .step_by(self.states.len())
                .map(|row| row.node().reshape(shape))
                .collect();
            let all =
                if batch == 1 { rows[0].clone() } else { Node::concat(&rows.iter().collect::<Vec<_>>(), 0) };
            cache.states.resize(index + 1, None);
            cache.states[*index] = Some(State(all));
        }
    }
}

/// Each row's states in memory of their own, or a session would keep those of its whole batch.
fn split_states(cache: &Cache, batch: usize) -> Vec<DynTensor> {
    let mut split = Vec::new();
    for row in 0..batch {
        for State(all) in cache.states.iter().flatten() {
            let own = all.fixed_narrow(0, row, 1).reshape(&[all.len() / batch]);
            split.push(DynTensor::wrap(if batch == 1 { own } else { own.copied() }));
        }
    }
    split
}
