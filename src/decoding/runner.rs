//! Runs a model's passes on its paged cache, from graphs that are built once for each size.

use super::engine::Model;
use super::paged_cache::PagedCache;
use super::pass::{Inputs, Outputs, PassLayout, Wanted};
use super::prefixes::PrefixCache;
use super::probe::Probe;
use super::sampler::{LogitsRow, Sampler};
use super::scheduler::{MAX_SEQUENCES, Pass, Scheduler};
use super::sequence::Sequence;
use super::{HiddenStates, Logits, TokenLogprobs, Tokens};
use crate::DynTensor;
use crate::backend::{Array, Device};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, count};
use crate::memory::try_zeros;
use crate::module::as_if_evaluating;
use crate::nn::{DecodeStep, LengthDependence, State};

type Backbone<'a> = DecodeStep<'a, Vec<State>, Inputs, Outputs>;

pub(super) struct Runner<'a> {
    model: Model<'a>,
    device: Device,
    pub cache: PagedCache,
    pub sampler: Sampler,
    pub has_host_ops: bool,
    scheduler: Scheduler,
    pub rope: LengthDependence,
    /// Those of a sequence that has read nothing.
    zero_states: Vec<DynTensor>,
    layout: PassLayout,
    /// For any tokens, and for those that are known to be in the vocabulary.
    backbones: [Backbone<'a>; 2],
    /// After a large pass it is a step of its own, on only the rows whose logits are wanted.
    head: DecodeStep<'a, Vec<State>, HiddenStates, Logits>,
}

fn backbones<'a>(model: &Model<'a>, layout: &PassLayout) -> [Backbone<'a>; 2] {
    [false, true].map(|is_in_range| {
        let (model, layout) = (model.clone(), layout.clone());
        DecodeStep::new(move |stores: &mut Vec<State>, inputs| {
            layout.build(&*model, stores, inputs, is_in_range)
        })
    })
}

/// Adds to the reply the log-probability of the token after `position`, unless an earlier reading has.
fn score(sequence: &mut Sequence, position: usize, logits: &LogitsRow) -> Result<()> {
    let scores = &mut sequence.reply.prompt_logprobs;
    if let Some(top) = sequence.scoring
        && position == scores.len()
    {
        scores.push(TokenLogprobs::of(sequence.tokens[position + 1], &logits.on_host()?.dense()?, top)?);
    }
    Ok(())
}

impl<'a> Runner<'a> {
    pub fn new(model: &Model<'a>, dtype: DType) -> Result<Self> {
        let Probe { layers, states, vocabulary, rope, has_host_ops } = Probe::of(&**model)?;
        let device = model.device();
        let prefixes = PrefixCache::new(rope.clone(), !states.is_empty());
        let cache = PagedCache::new(&layers, dtype, device, model.context(), prefixes);
        let mut zero_states = Vec::new();
        for (_, shape) in &states {
            let len = count(shape);
            let zeros = device.hold(Array::from_vec(try_zeros::<f32>(len)?, &[len]))?;
            zero_states.push(DynTensor::wrap(Node::from_array(zeros, Some(device))));
        }
        let layout = PassLayout {
            layers: cache.layers.clone(),
            table_widths: cache.table_widths(),
            states,
            vocabulary,
            max_rows_with_head: device.target().steps.max_rows_with_head,
        };
        let for_head = model.clone();
        Ok(Self {
            model: model.clone(),
            device,
            cache,
            sampler: Sampler::new(device),
            scheduler: Scheduler { steps: device.target().steps, is_recurrent: !zero_states.is_empty() },
            rope,
            has_host_ops,
            zero_states,
            backbones: backbones(model, &layout),
            layout,
            head: DecodeStep::new(move |_, hidden| as_if_evaluating(|| for_head.head(hidden))),
        })
    }

    /// Reads on in sequences that are not empty, and gives logits to those that it reads to their ends. Without
    /// `wants_logits`, it leaves each one's last token unread.
    pub fn step(&mut self, sequences: &mut [&mut Sequence], wants_logits: bool) -> Result<()> {
        for sequence in sequences.iter_mut() {
            sequence.refresh(&self.rope);
        }
        self.cache.prefixes.follow_weights(&*self.model, sequences);
        let (mut unread, mut stops) = (Vec::new(), Vec::new());
        for sequence in sequences.iter_mut() {
            // Pages that were filled by reading ahead had a token that was not known yet.
            self.cache.prefixes.remember(sequence, false);
            let mut end = sequence.tokens.len() - usize::from(!wants_logits);
            let mut stop = None;
            if sequence.scoring.is_some() {
                end = end.min(sequence.read.saturating_add(self.scheduler.max_shared()));
            } else {
                let empty = self.cache.empty_tables();
                stop = self.cache.prefixes.reuse(sequence, empty);
            }
            unread.push(stop.unwrap_or(end).saturating_sub(sequence.read));
            stops.push(stop);
        }
        let needs_rows = sequences.iter().any(|sequence| sequence.scoring.is_some());
        for pass in self.scheduler.passes(&unread, needs_rows) {
            self.find_pages(&pass, sequences)?;
            self.run(&pass, sequences, None)?;
            for &(at, _) in &pass.parts {
                let is_at_stop = stops[at] == Some(sequences[at].read);
                self.cache.prefixes.remember(sequences[at], is_at_stop);
                sequences[at].slide_windows();
            }
        }
        Ok(())
    }

    /// Whether `tokens`, which have a row for each of the sequences, can be their next pass. A state could not forget a token again.
    pub fn can_read_ahead(&self, sequences: &[&mut Sequence], tokens: &Tokens) -> bool {
        let has_room = |sequence: &&mut Sequence| {
            sequence.logits.is_some() && sequence.tokens.len() < self.model.context()
        };
        !self.scheduler.is_recurrent
            && !self.has_host_ops
            && sequences.iter().all(has_room)
            && tokens.node().shape()[0] == self.scheduler.padded(sequences.len())
    }

    /// What the states of one sequence take.
    pub fn state_bytes(&self) -> usize {
        self.zero_states.iter().map(|state| state.node().len() * size_of::<f32>()).sum()
    }

    /// Adds a 0 to each sequence, which stands for its row of `tokens`, and queues the pass that reads those.
    pub fn read_ahead(&mut self, sequences: &mut [&mut Sequence], tokens: &Tokens) {
        let mut unread = Vec::new();
        for sequence in sequences.iter_mut() {
            sequence.extend(&[0]);
            unread.push(sequence.refresh(&self.rope));
        }
        if unread.iter().all(|&count| count == 1) {
            let pass = self.scheduler.passes(&unread, false).remove(0);
            // After an error the tokens are merely unread, and the next step meets it again.
            self.find_pages(&pass, sequences).and_then(|()| self.run(&pass, sequences, Some(tokens))).ok();
            sequences.iter_mut().for_each(|sequence| sequence.slide_windows());
        }
    }

    fn find_pages(&mut self, pass: &Pass, sequences: &mut [&mut Sequence]) -> Result<()> {
        for &(at, _) in &pass.parts {
            if sequences[at].read == 0 {
                sequences[at].tables = self.cache.empty_tables();
                sequences[at].states.clone_from(&self.zero_states);
            }
        }
        for group in 0..self.cache.groups.len() {
            // The cache grows at once for the whole of these prompts, since each size needs plans of its own.
            let (mut now, mut soon) = (0, 0);
            for &(at, count) in &pass.parts {
                let Sequence { tables, read, tokens, .. } = &*sequences[at];
                now += tables[group].missing_for(read + count);
                soon += tables[group].missing_for(tokens.len() + 1);
            }
            self.cache.make_room(group, now, soon)?;
            for &(at, count) in &pass.parts {
                let Sequence { tables, read, .. } = &mut *sequences[at];
                self.cache.prepare_to_write(group, &mut tables[group], *read, *read + count)?;
            }
        }
        Ok(())
    }

    /// After an error, no sequence has read more than before. `on_device` replaces the sequences' own tokens.
    fn run(
        &mut self,
        pass: &Pass,
        sequences: &mut [&mut Sequence],
        on_device: Option<&Tokens>,
    ) -> Result<()> {
        let ((result, states), wanted) = self.run_backbone(pass, sequences, on_device)?;
        let has_head = self.layout.has_head([pass.batch, pass.len]);
        let mut last_logits = Vec::new();
        for chunk in wanted.chunks(self.scheduler.steps.max_logit_rows) {
            let (all, first) = if has_head {
                (Logits::wrap(result.node().clone()), 0)
            } else {
                (self.run_head(&result, chunk[0].row, self.scheduler.padded(chunk.len()))?, chunk[0].row)
            };
            for &Wanted { sequence, position, row } in chunk {
                let logits = LogitsRow { all: all.clone(), row: row - first };
                if position + 1 == sequences[sequence].tokens.len() {
                    last_logits.push((sequence, logits));
                } else {
                    score(sequences[sequence], position, &logits)?;
                }
            }
        }

        let mut states = states.into_iter();
        for &(at, count) in &pass.parts {
            sequences[at].read += count;
            sequences[at].states = states.by_ref().take(self.zero_states.len()).collect();
        }
        for (at, logits) in last_logits {
            sequences[at].logits = Some(logits);
        }
        Ok(())
    }

    fn run_backbone(
        &mut self,
        pass: &Pass,
        sequences: &[&mut Sequence],
        on_device: Option<&Tokens>,
    ) -> Result<(Outputs, Vec<Wanted>)> {
        let table_widths = self.cache.table_widths();
        if table_widths != self.layout.table_widths {
            self.layout.table_widths = table_widths;
            self.backbones = backbones(&self.model, &self.layout);
        }
        let ((tokens, numbers, mut states), wanted) = self.layout.inputs(pass, sequences)?;
        for _padding in pass.parts.len()..pass.batch {
            states.extend_from_slice(&self.zero_states);
        }
        let new_tokens = |&(at, count): &(usize, usize)| &sequences[at].tokens[sequences[at].read..][..count];
        let are_known =
            pass.parts.iter().flat_map(new_tokens).all(|&token| (token as usize) < self.layout.vocabulary);
        let backbone = &mut self.backbones[usize::from(are_known && self.device.target().has_own_memory)];
        Ok((backbone.call(&mut self.cache.stores, (on_device.unwrap_or(&tokens), numbers, states))?, wanted))
    }

    fn run_head(&mut self, hidden: &DynTensor, start: usize, rows: usize) -> Result<Logits> {
        let rows = Node::from_array(hidden.node().resident()?.rows(start, rows), Some(self.device));
        self.head.call(&mut Vec::new(), HiddenStates::wrap(rows))
    }

    /// Builds and compiles all that a step can need while the cache keeps its size.
    pub fn warm_up(&mut self) -> Result<()> {
        for group in 0..self.cache.groups.len() {
            self.cache.make_room(group, 2, 2)?;
            let page = self.cache.groups[group].allocator.allocate();
            self.cache.page_with(group, &self.cache.read_page(group, &page)?)?;
        }
        let max_rows = self.scheduler.steps.max_logit_rows.min(MAX_SEQUENCES);
        let longest = self
            .scheduler
            .padded(self.model.context().min(self.scheduler.steps.tokens.last().copied().unwrap_or(1)));
        for [batch, len] in self.scheduler.all_sizes().filter(|&[_, len]| len <= longest) {
            let ((result, _), _) = self.run_backbone(&Pass { batch, len, parts: Vec::new() }, &[], None)?;
            if self.layout.has_head([batch, len]) {
                self.sampler.warm_up(&Logits::wrap(result.node().clone()))?;
            } else if [batch, len] == [MAX_SEQUENCES, 1] {
                for &rows in self.scheduler.steps.tokens.iter().take_while(|&&rows| rows <= max_rows) {
                    let logits = self.run_head(&result, 0, rows)?;
                    self.sampler.warm_up(&logits)?;
                }
            }
        }
        Ok(())
    }
}
