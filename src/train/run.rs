//! Where a `Trainer` stands, and how a checkpoint holds that.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Number;

use super::batches::Order;
use super::checkpoint::{from_json, to_json};
use super::measure::Mean;
use super::{History, Progress};
use crate::error::{Error, Result};
use crate::tensor::Rng;

const NOTE: &str = "shapewise.trainer";
/// More than the history that fits in a header.
const MAX_NOTE_VALUES: usize = 12_000_000;

#[derive(Default)]
pub(super) struct Run {
    /// What is being trained, where that is known.
    pub subject: String,
    pub history: History,
    /// The batches of the current epoch that are done, and their loss.
    pub batch: usize,
    pub loss: Mean,
}

/// Floats are kept as their bits, since JSON has no NaN.
#[derive(Serialize, Deserialize)]
struct Note {
    subject: String,
    order: Order,
    history: Vec<Vec<(String, u64)>>,
    loss_sum: u64,
    /// What the batches in the sum weigh together. It is written as an integer if it is one.
    examples: Number,
}

impl Run {
    pub fn to_progress(&self, order: Order) -> Progress {
        let as_bits =
            |epoch: &Vec<(String, f64)>| epoch.iter().map(|(name, x)| (name.clone(), x.to_bits())).collect();
        let history = self.history.epochs.iter().map(as_bits).collect();
        let note = Note {
            subject: self.subject.clone(),
            order,
            history,
            loss_sum: self.loss.sum.to_bits(),
            examples: match Number::from_f64(self.loss.weight) {
                Some(weight) if self.loss.weight.fract() != 0.0 => weight,
                _ => (self.loss.weight as u64).into(),
            },
        };
        let notes = [(NOTE.to_owned(), to_json(&note))].into();
        Progress { epoch: self.history.len(), batch: self.batch, rng: Rng::new(0), notes }
    }

    pub fn of(progress: &Progress, subject: &str, order: Order, path: &Path) -> Result<Self> {
        let Some(note) = progress.notes.get(NOTE) else {
            return Err(Error::file(
                path,
                "no `Trainer` saved it; restore it first, and give the trainer a new path",
            ));
        };
        let note: Note = from_json(note, NOTE, MAX_NOTE_VALUES, path)?;
        if note.subject != subject {
            return Err(Error::file(
                path,
                format!("it is of another run, of {}; give this one a new path", note.subject),
            ));
        }
        // Between epochs, any data can follow.
        if progress.batch > 0 && !note.order.begins_like(order) {
            let problem =
                format!("it stopped within an epoch of {}, and cannot go on with {order}", note.order);
            return Err(Error::file(path, problem));
        }
        let mut history = History::new();
        for epoch in note.history {
            history.push(epoch.into_iter().map(|(name, bits)| (name, f64::from_bits(bits))));
        }
        let loss =
            Mean { sum: f64::from_bits(note.loss_sum), weight: note.examples.as_f64().unwrap_or_default() };
        Ok(Self { subject: note.subject, history, batch: progress.batch, loss })
    }
}
