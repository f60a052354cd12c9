//! Data-parallel training: several processes hold one model, and each takes a share of every batch.

mod gradients;
mod link;
mod model;
#[cfg(feature = "mpi")]
mod mpi;

use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::ops::Range;

use link::{Call, Link};
use rustc_hash::FxHashMap;

use crate::backend::Collective;
use crate::error::{Error, Result};
use crate::graph::divisor_values;
use crate::module::{Grads, Module};

/// The processes that `mpirun` or `srun` has started, each of which is a rank. Without a launcher there is one rank,
/// and every method here costs nothing.
///
/// ```
/// # use shapewise::prelude::*;
/// # dim!(Batch);
/// # let rng = &mut Rng::new(0);
/// # let (mut model, mut optimizer) = (Linear::<2, 1>::new(rng), Sgd::new(0.1));
/// # let inputs = Tensor::<_>::normal_sized(sizes![Batch::size(64), 2], rng);
/// let cluster = Cluster::join()?;
/// cluster.broadcast(&mut model)?;
/// for _ in 0..10 {
///     let share = cluster.share(64);
///     let x = inputs.narrow_sized::<0, _>(share.start, Batch::size(share.len()));
///     let (_, grads) = value_and_grad(&model, |model| model.forward(&x).square().mean_all());
///     let grads = cluster.average(&model, grads, share.len())?;
///     optimizer.step(&mut model, grads)?;
/// }
/// # Ok::<(), Error>(())
/// ```
///
/// All ranks must make the same calls of the methods that can fail, in the same order. A rank that drops its cluster
/// early, as on an error, makes the next such call fail on the others. One that panics ends the whole job.
/// A cluster stays on the thread that joined it.
pub struct Cluster {
    link: Option<Link>,
    /// Set by the first gradients, and only if all ranks have theirs on GPUs that can sum among themselves.
    collective: OnceCell<Option<Collective>>,
    /// How often each model's gradients have been averaged, by its first slot.
    averages: RefCell<FxHashMap<u64, u64>>,
}

impl Cluster {
    /// Joins the other ranks, once in a process.
    ///
    /// # Errors
    /// If there are several ranks but the feature `mpi` is off or the launcher is another MPI's, or if MPI has
    /// been started already or allows no threads.
    pub fn join() -> Result<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let ranks = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
            .into_iter()
            .find_map(number);
        // PMIx tells a process its rank, but not how many there are.
        let pmix_rank = number("PMIX_RANK");
        #[cfg(feature = "mpi")]
        if ranks.map_or(pmix_rank.is_some(), |ranks| ranks > 1) {
            let cluster = Self { link: Some(Link::new(Box::new(mpi::Mpi::start()?))), ..Self::alone() };
            // Each would otherwise train alone, and all would write the same files.
            return match ranks.filter(|&ranks| ranks != cluster.ranks()) {
                None => Ok(cluster),
                Some(ranks) => Err(Error::cluster(format!(
                    "{ranks} ranks were started, but MPI joins {}; use the `mpirun` of the MPI that this program was built \
                     with, or `srun --mpi=pmix`",
                    cluster.ranks()
                ))),
            };
        }
        if ranks.map_or(pmix_rank > Some(0), |ranks| ranks > 1) {
            return Err(Error::cluster(
                "this program was started on several ranks, but built without `--features mpi`",
            ));
        }
        Ok(Self::alone())
    }

    pub(super) fn alone() -> Self {
        Self { link: None, collective: OnceCell::new(), averages: RefCell::default() }
    }

    /// The number of this process, from 0. Rank 0 is the one to log and to save.
    pub fn rank(&self) -> usize {
        self.link.as_ref().map_or(0, |link| link.transport.rank())
    }

    /// How many there are.
    pub fn ranks(&self) -> usize {
        self.link.as_ref().map_or(1, |link| link.transport.ranks())
    }

    /// This rank's part of a batch of so many examples. Parts differ by one at most, and may be empty.
    pub fn share(&self, examples: usize) -> Range<usize> {
        let start = |rank: usize| examples / self.ranks() * rank + rank.min(examples % self.ranks());
        start(self.rank())..start(self.rank() + 1)
    }

    /// Gives every rank the parameters and buffers of rank 0, and dropout masks of its own. To resume, restore the
    /// checkpoint on every rank first.
    ///
    /// # Errors
    /// If the ranks' models differ in the name, shape or precision of a tensor, or in what is frozen. The message
    /// names the tensor, and nothing has changed. Also if another rank has left.
    pub fn broadcast<M: Module + ?Sized>(&self, model: &mut M) -> Result<()> {
        self.link.as_ref().map_or(Ok(()), |link| model::broadcast(link, &super::checkpoint::Parts::of(model)))
    }

    /// The gradients of the whole batch, given this rank's of a mean over its `examples`. All ranks get the same
    /// bits, so they clip, step and refuse a step alike. A loss that is one `CrossEntropy` with an ignored label
    /// or class weights is weighted by its own divisor instead. The statistics of batch norms are averaged too.
    ///
    /// This evaluates the gradients and their loss, which stays that of this rank's share: see [`mean`](Self::mean).
    ///
    /// # Errors
    /// If they belong to another model or to older weights, no rank has an example, evaluation fails, or another
    /// rank has left. Also if the ranks' weights differ, which a model's calls 1, 2, 4, 8 and so on check.
    pub fn average<M: Module + ?Sized>(&self, model: &M, mut grads: Grads, examples: usize) -> Result<Grads> {
        if self.link.is_none() {
            return Ok(grads);
        }
        let weight = match divisor_values(&grads.divisors, examples)[..] {
            [only] => only,
            _ => examples as f64,
        };
        grads.reweigh(weight, examples as f64);
        self.average_by_weight(model, grads, examples, weight)
    }

    /// The same for gradients of a sum over things that `weight` counts, which has been divided by the `examples`.
    pub(super) fn average_by_weight<M: Module + ?Sized>(
        &self,
        model: &M,
        mut grads: Grads,
        examples: usize,
        weight: f64,
    ) -> Result<Grads> {
        grads.divisors.clear();
        // The buffers are averaged by the examples, so the gradients are too, and are then corrected.
        let mut grads = self.average_by_examples(model, grads, examples)?;
        let weight_per_example = self.mean(weight / examples as f64, examples)?;
        if weight_per_example > 0.0 {
            grads.reweigh(1.0, weight_per_example);
        }
        Ok(grads)
    }

    fn average_by_examples<M: Module + ?Sized>(
        &self,
        model: &M,
        grads: Grads,
        examples: usize,
    ) -> Result<Grads> {
        let Some(link) = &self.link else { return Ok(grads) };
        let named = crate::module::named_params(model);
        let mut averages = self.averages.borrow_mut();
        let calls = averages.entry(named.first().map_or(0, |named| named.slot.id)).or_default();
        *calls += 1;
        if calls.is_power_of_two() {
            model::require_same_weights(link, &named)?;
        }
        gradients::average(link, &self.collective, &named, grads, examples)
    }

    /// Fails if the ranks' weights have drifted apart.
    pub(super) fn require_same_weights<M: Module + ?Sized>(&self, model: &M) -> Result<()> {
        self.link
            .as_ref()
            .map_or(Ok(()), |link| model::require_same_weights(link, &crate::module::named_params(model)))
    }

    /// The mean over all ranks' examples, given this rank's over its own. With none, its value does not count.
    ///
    /// # Errors
    /// If another rank has left.
    pub fn mean(&self, value: f64, examples: usize) -> Result<f64> {
        self.mean_and_weight(value, examples as f64).map(|(mean, _)| mean)
    }

    /// [`mean`](Self::mean) with any weight, and the weights of all ranks together.
    pub(super) fn mean_and_weight(&self, value: f64, weight: f64) -> Result<(f64, f64)> {
        let Some(link) = &self.link else { return Ok((value, weight)) };
        link.exchange(Call::Mean, [value, weight].map(f64::to_bits), |all| {
            let counted =
                all.iter().map(|words| words.map(f64::from_bits)).filter(|&[_, weight]| weight > 0.0);
            let sum: f64 = counted.clone().map(|[value, weight]| value * weight).sum();
            let total: f64 = counted.map(|[_, weight]| weight).sum();
            Ok((sum / total, total))
        })
    }

    /// Whether `flag` is set on any rank, so that all can stop at the same step.
    ///
    /// # Errors
    /// If another rank has left.
    pub fn any(&self, flag: bool) -> Result<bool> {
        let Some(link) = &self.link else { return Ok(flag) };
        link.exchange(Call::Any, [flag.into(), 0], |all| Ok(all.iter().any(|&[flag, _]| flag == 1)))
    }

    /// Checks that all ranks print `value` alike, such as the step that they resume from.
    ///
    /// # Errors
    /// If they do not, with `name` and two of the values. Also if another rank has left.
    pub fn require_same(&self, name: &str, value: impl fmt::Display) -> Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        link.require_same(Call::RequireSame, &value.to_string(), |first, other, rank| {
            format!(
                "all ranks must have the same {name}, but rank 0 has {first}, and rank {rank} has {other}"
            )
        })
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster rank {} of {}", self.rank(), self.ranks())
    }
}
