//! Examples, and their division into batches.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use super::Transformed;
use super::prefetch::{Request, Shared};
use crate::backend::{Array, Device};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::memory::try_collect;
use crate::tensor::raw::{self, Raw};
use crate::tensor::tensors::map_nodes;
use crate::tensor::{Rng, Tensors, eval};

/// Examples that can be fetched by number.
///
/// A tensor, or a tuple of tensors, is one if the first axis of each is a run-time dim that counts the examples.
/// So is a [`TokenFile`](super::TokenFile). Implement it for other data that does not fit in memory.
pub trait Dataset {
    /// Some of the examples.
    type Batch;

    /// How many examples there are.
    ///
    /// # Errors
    /// If the data is unusable.
    fn count(&self) -> Result<usize>;

    /// The examples with these numbers, in this order.
    ///
    /// `rng` is for augmentation. It depends only on the seed, the epoch and the place in it, so a resumed run gets the same.
    ///
    /// # Errors
    /// If they cannot be read.
    fn batch(&self, examples: &[usize], rng: &mut Rng) -> Result<Self::Batch>;

    /// The batch on `device`. A [`Trainer`](super::Trainer) asks this for its model's. By default it stays where it is.
    ///
    /// # Errors
    /// As for [`Tensor::to_device`](crate::Tensor::to_device).
    fn batch_to_device(&self, batch: Self::Batch, device: Device) -> Result<Self::Batch> {
        let _ = device;
        Ok(batch)
    }

    /// The same examples, with `transform` applied to each batch: to normalize or to augment it.
    fn transformed<Y: Tensors<Owned = Y>>(
        self,
        transform: impl Fn(Self::Batch, &mut Rng) -> Y + Send + Sync + 'static,
    ) -> Transformed<Self, Y>
    where
        Self: Sized,
    {
        Transformed::new(self, transform)
    }
}

impl<X: Tensors> Dataset for X {
    type Batch = X::Owned;

    fn count(&self) -> Result<usize> {
        let mut tensors = Vec::new();
        self.map_raw(&mut |raw| {
            tensors.push(raw.clone());
            raw.clone()
        });
        common_rows(&tensors)
    }

    fn batch(&self, examples: &[usize], _: &mut Rng) -> Result<X::Owned> {
        self.count()?;
        // Otherwise each batch would compute all of them again.
        eval(self)?;
        let index =
            Array::from_vec(try_collect(examples.iter().map(|&example| example as u64))?, &[examples.len()]);
        let index = Node::from_array(index, None);
        Ok(map_nodes(self, |rows| rows.gather_rows(&index, Location::caller())))
    }

    fn batch_to_device(&self, batch: X::Owned, device: Device) -> Result<X::Owned> {
        moved_to(&batch, device)
    }
}

/// Each of the tensors on `device`.
pub(super) fn moved_to<X: Tensors>(batch: &X, device: Device) -> Result<X::Owned> {
    let mut outcome = Ok(());
    let moved = map_nodes(batch, |node| match node.device().unwrap_or_default() == device {
        true => node.clone(),
        false => raw::to_device(node, device)
            .map_err(|error| outcome = Err(error))
            .unwrap_or_else(|()| node.clone()),
    });
    outcome.map(|()| moved)
}

/// Fails unless a dataset of `count` examples has all of these.
pub(super) fn check_examples(examples: &[usize], count: usize) -> Result<()> {
    match examples.iter().find(|&&example| example >= count) {
        Some(example) => {
            Err(Error::invalid_input(format_args!("there is no example {example} among {count}")))
        }
        None => Ok(()),
    }
}

fn common_rows(tensors: &[Raw]) -> Result<usize> {
    let mismatch = |problem| Err(Error::shape("batches", problem));
    for tensor in tensors {
        if !tensor.can_vary_in_rows() {
            return mismatch(format!(
                "the first axis of {tensor} must be a run-time dim of its own, such as `Batch`"
            ));
        } else if tensor.node.shape()[0] != tensors[0].node.shape()[0] {
            return mismatch(format!("{} and {tensor} hold different numbers of examples", tensors[0]));
        }
    }
    Ok(tensors.first().map_or(0, |tensor| tensor.node.shape()[0]))
}

/// A [`Dataset`] in batches, of which the last may be short.
///
/// The order depends only on the seed and the epoch's number, so a run can go on from any batch.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch);
/// let x = Tensor::<shape![Batch, 3]>::zeros_sized(sizes![Batch::size(5), 3]);
/// let y = Tensor::<shape![Batch], u32>::arange_sized(sizes![Batch::size(5)]);
/// let batches = Batches::new((x, y), 2)?.shuffled(7);
/// let mut lengths = Vec::new();
/// for batch in batches.epoch(0) {
///     let (_x, y) = batch?;
///     lengths.push(y.len());
/// }
/// assert_eq!(lengths, [2, 2, 1]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Batches<D: Dataset> {
    source: Source<D>,
    pub(super) order: Order,
}

/// The dataset, and who fetches from it.
#[derive(Clone)]
enum Source<D: Dataset> {
    Caller(D),
    Workers { data: Shared<D>, workers: usize },
}

/// All that decides which examples a batch holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Order {
    examples: usize,
    batch_size: usize,
    seed: Option<u64>,
    only_full: bool,
}

impl<D: Dataset> Batches<D> {
    /// In the order of the data.
    ///
    /// # Errors
    /// If `batch_size` is 0, or the tensors disagree on the number of examples.
    pub fn new(data: D, batch_size: usize) -> Result<Self> {
        Error::check_setting("the batch size", batch_size as f64, batch_size > 0, "at least 1")?;
        let order = Order { examples: data.count()?, batch_size, seed: None, only_full: false };
        Ok(Self { source: Source::Caller(data), order })
    }

    /// In a new random order each epoch, which takes 8 bytes an example. If there is no room, each batch is an error.
    #[must_use]
    pub fn shuffled(mut self, seed: u64) -> Self {
        self.order.seed = Some(seed);
        self
    }

    /// Leaves out a short last batch. PyTorch's `drop_last`.
    #[must_use]
    pub fn only_full(mut self) -> Self {
        self.order.only_full = true;
        self
    }

    /// Has so many threads fetch and evaluate the next batches while the caller works. PyTorch's `num_workers`.
    ///
    /// The batches and their order are the same as without, bit for bit. An error or a panic in the dataset reaches the caller in
    /// its batch's place. Each worker is at most two batches ahead. The threads belong to an epoch's iterator, and dropping that
    /// waits only for the batches that they have begun. With 0, the caller fetches and evaluates each batch.
    #[must_use]
    #[doc(alias = "num_workers")]
    pub fn prefetched(self, workers: usize) -> Self
    where
        D: Send + Sync + 'static,
        D::Batch: Tensors + Send,
    {
        self.prefetched_with(workers, |batch| eval(batch))
    }

    /// [`prefetched`](Self::prefetched) for a batch of any type, such as a struct of one's own. A worker calls `evaluate` on it, which
    /// should [`eval`] its tensors, or their work is left to the caller.
    #[must_use]
    pub fn prefetched_with(
        self,
        workers: usize,
        evaluate: impl Fn(&D::Batch) -> Result<()> + Send + Sync + 'static,
    ) -> Self
    where
        D: Send + Sync + 'static,
        D::Batch: Send,
    {
        let data = match self.source {
            Source::Caller(data) => Arc::new(data),
            Source::Workers { data, .. } => data.into_data(),
        };
        Self { source: Source::Workers { data: Shared::new(data, evaluate), workers }, order: self.order }
    }

    /// The examples.
    pub fn dataset(&self) -> &D {
        match &self.source {
            Source::Caller(data) => data,
            Source::Workers { data, .. } => data.data(),
        }
    }

    /// The number of batches in an epoch.
    pub fn len(&self) -> usize {
        let Order { examples, batch_size, only_full, .. } = self.order;
        if only_full { examples / batch_size } else { examples.div_ceil(batch_size) }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batches of one epoch.
    pub fn epoch(&self, epoch: usize) -> impl ExactSizeIterator<Item = Result<D::Batch>> {
        self.epoch_from(epoch, 0)
    }

    /// Those from the batch `first` on, without fetching the earlier ones: to go on from a checkpoint.
    pub fn epoch_from(&self, epoch: usize, first: usize) -> impl ExactSizeIterator<Item = Result<D::Batch>> {
        self.parts_from(epoch, first, |examples| 0..examples)
    }

    /// Of each batch, the part that `part` picks by its size. For an empty part it fetches two examples, since a
    /// dataset or a loss need not cope with none, nor a batch norm with one.
    pub(super) fn parts_from(
        &self,
        epoch: usize,
        first: usize,
        part: impl Fn(usize) -> Range<usize>,
    ) -> impl ExactSizeIterator<Item = Result<D::Batch>> {
        let requests = self.requests(epoch, first, part);
        match &self.source {
            Source::Workers { data, workers } => Epoch::Prefetched(data.prefetch(requests, *workers)),
            Source::Caller(data) => Epoch::Direct(requests.map(|request| {
                let Request { examples, mut rng } = request?;
                data.batch(&examples, &mut rng)
            })),
        }
    }

    /// What [`parts_from`](Self::parts_from) asks of the dataset.
    fn requests(
        &self,
        epoch: usize,
        first: usize,
        part: impl Fn(usize) -> Range<usize>,
    ) -> impl ExactSizeIterator<Item = Result<Request>> {
        let order = self.order;
        let shuffled = order.seed.map(|seed| order.shuffled(seed, epoch));
        let seeds = Rng::new(Rng::new(!order.seed.unwrap_or(0)).skipped(epoch as u64).next_u64());
        (first..self.len()).map(move |batch| {
            let size = order.size_of(batch);
            let part = Some(part(size)).filter(|part| !part.is_empty()).unwrap_or(0..size.min(2));
            let rng = Rng::new(seeds.skipped(batch as u64).next_u64() ^ part.start as u64);
            let start = batch * order.batch_size;
            let places = start + part.start..start + part.end;
            let examples = match &shuffled {
                None => try_collect(places),
                Some(Ok(examples)) => try_collect(examples[places].iter().copied()),
                Some(Err(_)) => Err(Error::out_of_memory(order.examples.saturating_mul(size_of::<usize>()))),
            };
            Ok(Request { examples: examples?, rng })
        })
    }
}

/// The batches of an epoch, whoever fetches them.
enum Epoch<A, B> {
    Direct(A),
    Prefetched(B),
}

impl<A: ExactSizeIterator, B: Iterator<Item = A::Item>> Iterator for Epoch<A, B> {
    type Item = A::Item;

    fn next(&mut self) -> Option<A::Item> {
        match self {
            Self::Direct(batches) => batches.next(),
            Self::Prefetched(batches) => batches.next(),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        match self {
            Self::Direct(batches) => batches.size_hint(),
            Self::Prefetched(batches) => batches.size_hint(),
        }
    }
}

impl<A: ExactSizeIterator, B: Iterator<Item = A::Item>> ExactSizeIterator for Epoch<A, B> {}

impl<D: Dataset> std::fmt::Debug for Batches<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Batches of {}", self.order)
    }
}

impl Order {
    /// Whether only the short last batch can differ.
    pub fn begins_like(self, other: Self) -> bool {
        Self { only_full: other.only_full, ..self } == other
    }

    /// The number of examples in one batch.
    pub fn size_of(&self, batch: usize) -> usize {
        self.batch_size.min(self.examples - batch * self.batch_size)
    }

    /// Stored checkpoints rely on this order, so it must never change.
    fn shuffled(&self, seed: u64, epoch: usize) -> Result<Vec<usize>> {
        let mut examples = try_collect(0..self.examples)?;
        let mut rng = Rng::new(Rng::new(seed).skipped(epoch as u64).next_u64());
        (1..examples.len()).rev().for_each(|last| examples.swap(last, rng.below(last + 1)));
        Ok(examples)
    }
}

impl std::fmt::Display for Order {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let full = if self.only_full { "full " } else { "" };
        write!(f, "{} examples in {full}batches of {}", self.examples, self.batch_size)?;
        self.seed.map_or(Ok(()), |seed| write!(f, ", shuffled with the seed {seed}"))
    }
}
