//! L-BFGS. Its vectors hold all parameters at once, and lie on the host.

mod line_search;

use std::collections::VecDeque;
use std::ops::{Add, Mul};
use std::panic::Location;
use std::sync::Arc;

use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::{Node, walk};
use crate::ir::{DType, Element, Elementwise, Op, count};
use crate::memory::{try_collect, try_with_capacity};
use crate::module::{Grads, Module, Slot, slots, try_value_and_grad};
use crate::tensor::{Tensor, on_cpu};

/// The limited-memory BFGS method, for smooth losses that are the same on every call: full batches, and no dropout.
///
/// It calls the loss itself, many times in a step, so it is no [`Optimizer`](super::Optimizer). It updates no buffers, and
/// checkpoints do not save what it remembers. With parameters in f64 it computes in f64, and so takes a loss as it was before
/// its last `cast`.
///
/// ```
/// # use shapewise::{optim::Lbfgs, prelude::*};
/// let mut point = Param::new(Tensor::new([5f32, -3.0]));
/// let loss = Lbfgs::new().step(&mut point, |p| ((p.tensor() - 1.0).square() * Tensor::new([1.0, 100.0])).sum_all())?;
/// assert!(loss < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Lbfgs {
    fixed_rate: Option<f64>,
    max_iterations: usize,
    history: usize,
    tolerances: Tolerances,
    /// The slots that the pairs belong to.
    slots: Vec<u64>,
    /// Oldest first. They are in f64 if any parameter is.
    pairs: Pairs<f32>,
    pairs_in_f64: Pairs<f64>,
}

type Pairs<T> = VecDeque<Arc<Pair<T>>>;

/// The element type of the vectors.
trait Real: Element + Into<f64> + Add<Output = Self> + Mul<Output = Self> {
    fn of(value: f64) -> Self;
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

crate::opaque::debug_as_name!([] Lbfgs);

#[derive(Clone, Copy)]
struct Tolerances {
    gradient: f64,
    change: f64,
}

/// One move, and what it did to the gradient.
struct Pair<T> {
    moved: Vec<T>,
    change: Vec<T>,
    /// Their dot product.
    curvature: f64,
}

/// The loss and its gradient at some weights.
struct Point<T> {
    weights: Vec<T>,
    loss: f64,
    gradient: Vec<T>,
}

type Evaluate<'a, T> = dyn FnMut(Vec<T>) -> Result<Point<T>> + 'a;
type Differentiate<'a> = dyn FnMut() -> Result<(Tensor<()>, Grads)> + 'a;

impl Default for Lbfgs {
    fn default() -> Self {
        Self::new()
    }
}

impl Lbfgs {
    /// With a line search for the strong Wolfe conditions, 20 iterations in a step, and a history of 100.
    pub fn new() -> Self {
        Self {
            fixed_rate: None,
            max_iterations: 20,
            history: 100,
            tolerances: Tolerances { gradient: 1e-7, change: 1e-9 },
            slots: Vec::new(),
            pairs: VecDeque::new(),
            pairs_in_f64: VecDeque::new(),
        }
    }

    /// No line search: each iteration goes this share of the way that is proposed. That is PyTorch's default.
    #[must_use]
    pub fn fixed_rate(self, rate: f64) -> Self {
        Self { fixed_rate: Some(rate), ..self }
    }

    /// The most moves in one step.
    #[must_use]
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// How many moves it remembers. Each takes twice the memory of the parameters.
    #[must_use]
    pub fn history(self, history: usize) -> Self {
        Self { history, ..self }
    }

    /// A step ends early once no element of the gradient is above `gradient`, or a move changes the loss or the weights
    /// by less than `change`. They start as 1e-7 and 1e-9.
    #[must_use]
    pub fn tolerances(self, gradient: f64, change: f64) -> Self {
        Self { tolerances: Tolerances { gradient, change }, ..self }
    }

    /// Lowers `loss` by changing the parameters of `model` that are not frozen, and gives its value at the new weights.
    ///
    /// # Errors
    /// If a setting is out of range, evaluation fails, or the loss or its gradient is not finite where no line search
    /// can step back. Then nothing has changed.
    #[track_caller]
    pub fn step<M: Module + ?Sized>(
        &mut self,
        model: &mut M,
        mut loss: impl FnMut(&M) -> Tensor<()>,
    ) -> Result<f32> {
        let site = Location::caller();
        let trained: Vec<Arc<Slot>> =
            slots(model).into_iter().map(|(_, slot)| slot).filter(|slot| !slot.is_frozen()).collect();
        let originals: Vec<Node> = trained.iter().map(|slot| slot.node()).collect();
        let mut next = self.clone();
        next.slots = trained.iter().map(|slot| slot.id).collect();
        if next.slots != self.slots {
            next.pairs.clear();
            next.pairs_in_f64.clear();
        }
        let differentiate = &mut || try_value_and_grad(&*model, site, |model| Ok(loss(model)));
        let outcome = if originals.iter().any(|weights| weights.dtype() == DType::F64) {
            self.descend(&mut next.pairs_in_f64, &trained, &originals, differentiate)
        } else {
            self.descend(&mut next.pairs, &trained, &originals, differentiate)
        };
        match outcome {
            Ok(loss) => {
                *self = next;
                Ok(loss as f32)
            }
            Err(error) => {
                trained.iter().zip(originals).for_each(|(slot, original)| *slot.lock() = original);
                Err(error)
            }
        }
    }

    /// Moves the `trained` slots on from their `originals`, and gives the loss there.
    fn descend<T: Real>(
        &self,
        pairs: &mut Pairs<T>,
        trained: &[Arc<Slot>],
        originals: &[Node],
        differentiate: &mut Differentiate,
    ) -> Result<f64> {
        let mut evaluate = |weights: Vec<T>| {
            set(trained, &weights)?;
            let (loss, mut grads) = differentiate()?;
            if !trained.is_empty() && grads.entries.iter().all(|entry| entry.gradient.is_none()) {
                return Err(Error::nothing_to_train());
            }
            let loss = if T::DTYPE == DType::F64 { before_rounding(loss.node()) } else { loss.raw.node };
            grads.losses.push(loss.clone());
            grads.eval()?;
            let entries =
                grads.entries.iter().filter(|entry| trained.iter().any(|slot| slot.id == entry.slot));
            let gradients = entries
                .zip(originals)
                .map(|(entry, like)| entry.gradient.clone().unwrap_or_else(|| like.zeros_like()));
            let gradient = joined(&gradients.collect::<Vec<_>>())?;
            Ok(Point { weights, loss: loss.array()?.get::<T>(0).into(), gradient })
        };
        let end = self.minimize(pairs, joined(originals)?, &mut evaluate)?;
        set(trained, &end.weights).map(|()| end.loss)
    }

    fn minimize<T: Real>(
        &self,
        pairs: &mut Pairs<T>,
        weights: Vec<T>,
        evaluate: &mut Evaluate<T>,
    ) -> Result<Point<T>> {
        let Tolerances { gradient: flat, change: negligible } = self.tolerances;
        Error::check_not_negative("the learning rate", self.fixed_rate.unwrap_or(1.0))?;
        [flat, negligible]
            .into_iter()
            .try_for_each(|tolerance| Error::check_not_negative("a tolerance", tolerance))?;
        let mut here = evaluate(weights)?.finite()?;
        for _ in 0..self.max_iterations {
            let direction = direction(pairs, &here.gradient)?;
            if largest(&here.gradient) <= flat || dot(&here.gradient, &direction) > -negligible {
                break;
            }
            // Until a curvature is known, the gradient's size says nothing of how far to go.
            let size: f64 = here.gradient.iter().map(|&x| x.into().abs()).sum();
            let length = if pairs.is_empty() { size.recip().min(1.0) } else { 1.0 };
            let mut at = |length: f64| evaluate(plus(&here.weights, length, &direction)?);
            let found = match self.fixed_rate {
                Some(rate) => Some(at(length * rate)?.finite()?),
                None => line_search::search(&here, &direction, length, &mut at)?,
            };
            let Some(there) = found else { break };
            let moved = plus(&there.weights, -1.0, &here.weights)?;
            let has_settled = largest(&moved) <= negligible || (there.loss - here.loss).abs() < negligible;
            self.remember(pairs, moved, plus(&there.gradient, -1.0, &here.gradient)?);
            here = there;
            if has_settled {
                break;
            }
        }
        Ok(here)
    }

    /// A move along which the loss does not curve upwards would spoil the estimate, and is left out.
    fn remember<T: Real>(&self, pairs: &mut Pairs<T>, moved: Vec<T>, change: Vec<T>) {
        let curvature = dot(&moved, &change);
        let least = if T::DTYPE == DType::F64 { 1e-30 } else { 1e-10 };
        if curvature > least {
            pairs.push_back(Arc::new(Pair { moved, change, curvature }));
        }
        pairs.drain(..pairs.len().saturating_sub(self.history));
    }
}

/// Minus the gradient, times the estimate of the inverse Hessian: Nocedal's two-loop recursion.
fn direction<T: Real>(pairs: &Pairs<T>, gradient: &[T]) -> Result<Vec<T>> {
    let mut direction = try_collect(gradient.iter().map(|&x| x * T::of(-1.0)))?;
    let mut shares = Vec::new();
    for pair in pairs.iter().rev() {
        let share = dot(&pair.moved, &direction) / pair.curvature;
        add(&mut direction, -share, &pair.change);
        shares.push(share);
    }
    let scale = pairs.back().map_or(1.0, |newest| newest.curvature / dot(&newest.change, &newest.change));
    direction.iter_mut().for_each(|x| *x = *x * T::of(scale));
    for (pair, share) in pairs.iter().zip(shares.into_iter().rev()) {
        let correction = share - dot(&pair.change, &direction) / pair.curvature;
        add(&mut direction, correction, &pair.moved);
    }
    Ok(direction)
}

impl<T: Real> Point<T> {
    fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.gradient.iter().all(|&x| x.into().is_finite())
    }

    fn finite(self) -> Result<Self> {
        if self.is_finite() { Ok(self) } else { Err(Error::non_finite_gradients(None, None)) }
    }
}

/// A loss in f64. If it was cast to f32 at its end, with all its digits.
fn before_rounding(loss: &Node) -> Node {
    let is_cast = |node: &Node| node.id() == loss.id() && *node.op() == Op::Map(Elementwise::Cast);
    let (visits, _) = walk(&[loss], |node, _| is_cast(node));
    visits[0].node.cast(DType::F64)
}

fn joined<T: Real>(nodes: &[Node]) -> Result<Vec<T>> {
    let mut all = try_with_capacity(nodes.iter().map(Node::len).sum())?;
    for node in nodes {
        all.extend_from_slice(&node.cast(T::DTYPE).array()?.dense()?);
    }
    Ok(all)
}

fn set<T: Real>(slots: &[Arc<Slot>], mut weights: &[T]) -> Result<()> {
    for slot in slots {
        let shape = slot.shape();
        let own = weights.split_off(..count(&shape)).expect("there is a weight for each element");
        let new = slot.prepared(&on_cpu(Array::from_vec(try_collect(own.iter().copied())?, &shape)))?;
        *slot.lock() = new;
    }
    Ok(())
}

fn dot<T: Real>(a: &[T], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * b.into()).sum()
}

fn largest<T: Real>(x: &[T]) -> f64 {
    x.iter().fold(0.0, |largest, &x| x.into().abs().max(largest))
}

fn add<T: Real>(sum: &mut [T], factor: f64, term: &[T]) {
    sum.iter_mut().zip(term).for_each(|(sum, &term)| *sum = *sum + T::of(factor) * term);
}

fn plus<T: Real>(start: &[T], factor: f64, term: &[T]) -> Result<Vec<T>> {
    let mut sum = try_collect(start.iter().copied())?;
    add(&mut sum, factor, term);
    Ok(sum)
}
