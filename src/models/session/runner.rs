//! Runs the tokens of several sequences through a model as one, in a few fixed numbers of rows.

use std::sync::Arc;

use super::scores::Scores;
use super::sequence::Sequence;
use crate::Tensor;
use crate::backend::{Array, Pages, Span, try_zeros};
use crate::error::Result;
use crate::models::packed::{Packed, Rows};
use crate::models::{LanguageModel, Logits, Seq, Tokens};
use crate::nn::{DecodeStep, KvCache, PageTable, Positions};
use crate::tensor::on_no_device;

/// The numbers of rows that have a plan. A step is padded to the next.
pub(super) const BUCKETS: [usize; 15] = [1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256];
pub(super) const MAX_ROWS: usize = BUCKETS[BUCKETS.len() - 1];
/// Scores are far wider than features, so fewer rows are scored at once.
pub(super) const MOST_SCORED: usize = 32;

type Numbers = Tensor<crate::shape![Seq], u32>;
/// The caches are no part of a step's state, which is so empty.
type Step<X, Y> = DecodeStep<'static, Option<KvCache>, X, Y>;

pub(super) struct Runner {
    table: PageTable,
    /// From tokens, their positions and their sequences' lengths.
    features: Step<(Tokens, Numbers, Numbers), Rows>,
    scores: Step<Rows, Logits>,
}

fn bucket(rows: usize) -> usize {
    BUCKETS.into_iter().find(|&bucket| bucket >= rows).expect("no step has more rows than the last bucket")
}

fn packed(model: &Arc<dyn LanguageModel>) -> &dyn Packed {
    model.packed().expect("only such models get a runner")
}

impl Runner {
    pub fn new(model: &Arc<dyn LanguageModel>) -> Self {
        let table = PageTable::default();
        let caches = table.caches(packed(model).caches(), model.device());
        let [for_features, for_scores] = [model.clone(), model.clone()];
        let features = DecodeStep::new(move |_, (tokens, indices, lengths): &(Tokens, Numbers, Numbers)| {
            let positions = Positions::of(indices.node().unsqueeze(0), lengths.node().unsqueeze(0));
            packed(&for_features).features(tokens, &positions, &mut caches.clone())
        });
        let scores = DecodeStep::new(move |_, features: &Rows| packed(&for_scores).scores(features));
        Self { table, features, scores }
    }

    /// Reads so many more tokens of each sequence, and gives the scores of those that it has then read to their ends.
    pub fn read(&mut self, parts: &mut [(&mut Sequence, usize)]) -> Result<Vec<Option<Scores>>> {
        let features = self.features(parts)?;
        let mut wanted = Vec::new();
        let mut end = 0;
        for (part, (sequence, count)) in parts.iter().enumerate() {
            end += count;
            if *count > 0 && sequence.seen + count == sequence.tokens.len() {
                wanted.push((part, end - 1));
            }
        }
        let mut all = vec![None; parts.len()];
        for wanted in wanted.chunks(MOST_SCORED) {
            let scores = self.scores(&features, wanted.iter().map(|&(_, row)| row))?;
            for (row, &(part, _)) in wanted.iter().enumerate() {
                all[part] = Some(Scores { all: scores.clone(), row });
            }
        }
        parts.iter_mut().for_each(|(sequence, count)| sequence.seen += *count);
        Ok(all)
    }

    fn features(&mut self, parts: &mut [(&mut Sequence, usize)]) -> Result<Array> {
        let [mut tokens, mut indices, mut lengths] = [const { Vec::<u32>::new() }; 3];
        let mut spans = Vec::new();
        for (sequence, len) in parts.iter_mut().filter(|(_, len)| *len > 0) {
            let (start, len) = (sequence.seen, *len);
            tokens.extend(&sequence.tokens[start..start + len]);
            indices.extend(start as u32..(start + len) as u32);
            lengths.resize(tokens.len(), sequence.tokens.len() as u32);
            let none = Pages::new(sequence.pages.dtype());
            spans.push(Span { pages: std::mem::replace(&mut sequence.pages, none), start, len });
        }
        let rows = bucket(tokens.len());
        [&mut tokens, &mut indices, &mut lengths].into_iter().for_each(|numbers| numbers.resize(rows, 0));
        let inputs = (
            on_no_device(tokens, &[1, rows]),
            on_no_device(indices, &[rows]),
            on_no_device(lengths, &[rows]),
        );

        *self.table.spans() = spans;
        let features = self.features.call(&mut None, inputs);
        for ((sequence, _), span) in
            parts.iter_mut().filter(|(_, len)| *len > 0).zip(self.table.spans().drain(..))
        {
            sequence.pages = span.pages;
        }
        features?.node().array()
    }

    fn scores(&mut self, features: &Array, rows: impl ExactSizeIterator<Item = usize>) -> Result<Array> {
        let shape = [1, bucket(rows.len()), features.layout().shape[2]];
        let features = features.dense::<f32>()?;
        let mut chosen = try_zeros(shape[1] * shape[2])?;
        for (to, row) in chosen.chunks_mut(shape[2]).zip(rows) {
            to.copy_from_slice(&features[row * shape[2]..][..shape[2]]);
        }
        self.scores.call(&mut None, on_no_device(chosen, &shape))?.node().array()
    }

    /// Builds every graph that a step can need.
    pub fn warm_up(&mut self) -> Result<()> {
        for rows in BUCKETS {
            let numbers = || on_no_device(vec![0; rows], &[rows]);
            let features = self
                .features
                .call(&mut None, (on_no_device(vec![0; rows], &[1, rows]), numbers(), numbers()))?;
            if rows <= MOST_SCORED {
                self.scores(&features.node().array()?, 0..rows)?;
            }
        }
        Ok(())
    }
}
