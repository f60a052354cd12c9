//! A session on the model's own [`Decode`]: for a GPU, for Mamba, and for users' models.

use std::sync::Arc;

use super::scores::Scores;
use super::sequence::Sequence;
use crate::error::{Error, Result};
use crate::models::language::capacity_for;
use crate::models::{Decode, LanguageModel};
use crate::tensor::{misfit, on_no_device};

/// The most tokens that go through the model at once.
const CHUNK: usize = 256;
const LEAST_CAPACITY: usize = 1024;

self_cell::self_cell!(
    struct OwnedDecode {
        owner: Arc<dyn LanguageModel>,
        #[not_covariant]
        dependent: Decode,
    }
);

pub(super) struct Fallback {
    decode: OwnedDecode,
    capacity: usize,
    /// Those after the last token that it has read.
    scores: Option<Scores>,
}

/// Reads some of the first `end` tokens. Gives the scores after them once it has read all.
pub(super) fn step(
    model: &Arc<dyn LanguageModel>,
    sequence: &mut Sequence,
    end: usize,
) -> Result<Option<Scores>> {
    let len = sequence.tokens.len();
    // Its caches cannot grow, so it starts again with twice the room.
    let is_bounded = model.context() < usize::MAX;
    let mut fallback =
        sequence.fallback.take().filter(|old| end <= old.capacity || !is_bounded).unwrap_or_else(|| {
            let wanted = (len + 1).next_power_of_two().max(LEAST_CAPACITY).min(model.context());
            let capacity = capacity_for(&**model, len, wanted);
            sequence.forget_from(0);
            Fallback {
                decode: OwnedDecode::new(model.clone(), |model| model.decode(capacity)),
                capacity,
                scores: None,
            }
        });
    // If it fails, nobody knows what it has kept.
    let seen = std::mem::take(&mut sequence.seen);
    // In powers of two, so that few plans serve all lengths.
    let count = end.saturating_sub(seen).checked_ilog2().map_or(0, |power| CHUNK.min(1 << power));
    if count > 0 {
        let tokens = on_no_device(sequence.tokens[seen..][..count].to_vec(), &[1, count]);
        let scores = misfit::attempt(|| fallback.decode.with_dependent_mut(|_, decode| decode.step(&tokens)));
        fallback.scores = Some(Scores { all: scores.map_err(Error::custom)??.node().array()?, row: 0 });
    }
    sequence.seen = seen + count;
    let scores = fallback.scores.clone().filter(|_| sequence.seen == len);
    sequence.fallback = Some(fallback);
    Ok(scores)
}
