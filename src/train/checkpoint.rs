//! All that a run needs to go on bit for bit, in one safetensors file. `docs/files.md` gives the format.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::backend::Array;
use crate::error::{Error, Result};
use crate::io::limits::check_json;
use crate::io::{Entry, OwnFormat, TensorFile};
use crate::ir::DType;
use crate::module::weights::{self, Matching, RESERVED};
use crate::module::{Conversion, Item, Module, NamedParam, Stream, for_each, named_params};
use crate::optim::state::Summary;
use crate::optim::{Core, Optimizer, UpdateRule};
use crate::tensor::{Rng, on_cpu};

const OPTIMIZER: &str = "shapewise.optimizer";
const PROGRESS: &str = "shapewise.progress";
/// What the names of a `Trainer`'s moving average begin with.
const AVERAGE: &str = "shapewise.average.";
/// In the JSON under those keys.
const MAX_OPTIMIZER_VALUES: usize = 10_000;
const MAX_PROGRESS_VALUES: usize = 1_000_000;

/// Where a training loop stands, apart from its model and its optimizer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The epochs that are complete.
    pub epoch: usize,
    /// The batches of the next epoch that are done.
    pub batch: usize,
    /// The loop's own generator.
    #[serde(with = "as_number")]
    pub rng: Rng,
    /// Whatever else the loop wants back. Keys that begin with `shapewise.` are the library's.
    pub notes: BTreeMap<String, String>,
}

impl Progress {
    /// At the start.
    pub fn new(rng: Rng) -> Self {
        Self { epoch: 0, batch: 0, rng, notes: BTreeMap::new() }
    }
}

mod as_number {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::Rng;

    pub fn serialize<S: Serializer>(rng: &Rng, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(rng.state())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Rng, D::Error> {
        u64::deserialize(deserializer).map(Rng::new)
    }
}

/// A saved run: weights, buffers, dropout's random state, the optimizer's state and schedule, and the [`Progress`].
///
/// ```
/// # use shapewise::prelude::*;
/// # let path = std::env::temp_dir().join(format!("shapewise-doc-{}.safetensors", std::process::id()));
/// let mut progress = Progress::new(Rng::new(0));
/// let (mut model, mut optimizer) = (Linear::<4, 2>::new(&mut progress.rng), AdamW::new(1e-3));
/// progress.epoch = 3;
/// Checkpoint::save(&path, &model, &optimizer, &progress)?;
///
/// let progress = Checkpoint::open(&path)?.restore(&mut model, &mut optimizer)?;
/// assert_eq!(progress.epoch, 3);
/// # std::fs::remove_file(path).unwrap();
/// # Ok::<(), Error>(())
/// ```
pub struct Checkpoint {
    file: TensorFile,
    optimizer: Summary,
    progress: Progress,
}

impl Checkpoint {
    /// Writes one to a temporary file, syncs it and renames it, so that `path` always holds a whole checkpoint.
    ///
    /// # Errors
    /// If it cannot be written, or a setting of the optimizer is out of range. The earlier one is then as it was.
    pub fn save<M: Module + ?Sized, R: UpdateRule>(
        path: impl AsRef<Path>,
        model: &M,
        optimizer: &Optimizer<R>,
        progress: &Progress,
    ) -> Result<()> {
        write(path.as_ref(), &Parts::of(model), &optimizer.rule, &optimizer.core, progress)
    }

    /// Opens one, and checks its version and its checksum.
    ///
    /// # Errors
    /// If it cannot be read, is no checkpoint, is damaged, or is from a newer release.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_from(&TensorFile::open(path)?)
    }

    /// [`open`](Self::open) for a file that is open already.
    ///
    /// # Errors
    /// As for `open`.
    pub fn open_from(file: &TensorFile) -> Result<Self> {
        file.verify()?;
        if !file.is(OwnFormat::CHECKPOINT) {
            let problem =
                "it is no checkpoint, or its header is damaged; `load_weights` takes a file of weights";
            return Err(Error::file(file.path(), problem));
        }
        let field = |key: &str| file.metadata().get(key).map_or("", String::as_str);
        let optimizer = from_json(field(OPTIMIZER), OPTIMIZER, MAX_OPTIMIZER_VALUES, file.path())?;
        Ok(Self {
            optimizer,
            progress: from_json(field(PROGRESS), PROGRESS, MAX_PROGRESS_VALUES, file.path())?,
            file: file.clone(),
        })
    }

    /// Where the loop stood. Its notes can say how to build the model that is to be restored.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Puts the model and the optimizer back as they were, and returns the progress.
    ///
    /// That includes the precision of the weights, which are never rounded, and the optimizer's step count, rate and
    /// schedule. Its other settings, the training mode and what is frozen stay as the program has made them, and so
    /// does the seed of a dropout layer that the checkpoint does not have.
    ///
    /// # Errors
    /// If tensors are missing, unexpected or misshapen, all of which it lists, or the optimizer is of another kind.
    /// After any error nothing has changed.
    pub fn restore<M: Module + ?Sized, R: UpdateRule>(
        &self,
        model: &mut M,
        optimizer: &mut Optimizer<R>,
    ) -> Result<Progress> {
        self.restore_parts(Parts::of(model), &optimizer.rule, &mut optimizer.core)
    }

    pub(super) fn has_average(&self) -> bool {
        self.file.entries().iter().any(|entry| entry.name().starts_with(AVERAGE))
    }

    pub(super) fn restore_parts(
        &self,
        parts: Parts,
        rule: &dyn UpdateRule,
        core: &mut Core,
    ) -> Result<Progress> {
        let mut matching = Matching::new(&self.file);
        let state = self.optimizer.find((core, rule), &parts.named, &self.file, &mut matching)?;
        let weights = matching.weights(parts.named);
        let is_saved = |param: &NamedParam| self.file.entry(&param.paths[0]).is_some();
        let average = matching.weights(parts.average.into_iter().filter(is_saved).collect());
        // A model may have gained dropout since, through its config or a later release.
        let mut saved = parts.streams;
        saved.retain(|(name, _)| self.file.entry(name).is_some());
        let streams: Vec<&Entry> = saved.iter().filter_map(|(name, _)| matching.need(name, &[2])).collect();
        matching.finish(|name| name == crate::io::CHECKSUM || name.starts_with(AVERAGE))?;

        let read = |entry: &Entry| {
            let array = entry.read(DType::I64, false)?.array()?;
            Ok([0, 1].map(|at| array.get::<i64>(at).cast_unsigned()))
        };
        let streams = streams.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        let (weights, state) = (weights.read(Conversion::restoring(&self.file))?, state.read()?);
        let average = average.read(Conversion::restoring(&self.file))?;

        weights.commit();
        average.commit();
        core.restore(&self.optimizer, state);
        saved.iter().zip(streams).for_each(|((_, stream), state)| stream.set_state(state));
        Ok(self.progress.clone())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint {} at step {}", self.file.path().display(), self.optimizer.steps)
    }
}

/// What a checkpoint keeps of a model.
pub(super) struct Parts {
    pub named: Vec<NamedParam>,
    /// With the name of each one's tensor.
    pub streams: Vec<(String, Stream)>,
    /// The tensors of a moving average, under their names in the file.
    average: Vec<NamedParam>,
}

impl Parts {
    pub fn of<M: Module + ?Sized>(model: &M) -> Self {
        let mut streams = Vec::new();
        for_each(model, |path, item| {
            if let Item::Stream(stream) = item {
                streams.push((format!("{RESERVED}random.{path}"), stream.shared()));
            }
        });
        Self { named: named_params(model), streams, average: Vec::new() }
    }

    pub fn with_average<M: Module + ?Sized>(self, average: Option<&M>) -> Self {
        let mut average = average.map(named_params).unwrap_or_default();
        for param in &mut average {
            param.paths = vec![format!("{AVERAGE}{}", param.paths[0])];
        }
        Self { average, ..self }
    }

    /// With the weights of `model`, which is built alike, in the place of its own. `core` gets the states under those.
    pub fn with_weights_of<M: Module + ?Sized>(self, model: &M, core: &mut Core) -> Self {
        let named = named_params(model);
        core.move_states(&self.named, &named);
        Self { named, ..self }
    }
}

pub(super) fn write(
    path: &Path,
    parts: &Parts,
    rule: &dyn UpdateRule,
    core: &Core,
    progress: &Progress,
) -> Result<()> {
    let progress = to_json(progress);
    check_json(progress.as_bytes(), MAX_PROGRESS_VALUES).map_err(|problem| {
        Error::file(path, format!("it was not written: in its `{PROGRESS}`: {problem}"))
    })?;
    let mut tensors = weights::named(&parts.named);
    for (name, stream) in &parts.streams {
        // Signed, since PyTorch barely supports unsigned 64 bits.
        tensors
            .push(name.clone(), on_cpu(Array::from_vec(stream.state().map(u64::cast_signed).into(), &[2])));
    }
    // Weights in fewer bits are never averaged, so the model's own serve.
    for param in parts.average.iter().filter(|param| !param.slot.is_narrow()) {
        tensors.push(param.paths[0].clone(), param.slot.node());
    }
    let optimizer = core.save(rule, &parts.named, &mut tensors)?;
    tensors
        .with_metadata(OPTIMIZER, to_json(&optimizer))
        .with_metadata(PROGRESS, progress)
        .save_as(OwnFormat::CHECKPOINT, path)
}

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every key is a string")
}

pub(super) fn from_json<T: DeserializeOwned>(
    text: &str,
    key: &str,
    most_values: usize,
    path: &Path,
) -> Result<T> {
    check_json(text.as_bytes(), most_values)
        .map_err(|problem| Error::file(path, format!("in its `{key}`: {problem}")))?;
    serde_json::from_str(text)
        .map_err(|error| Error::file(path, format!("its `{key}` is missing or damaged: {error}")))
}
