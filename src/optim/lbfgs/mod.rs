//! L-BFGS. Its vectors hold all parameters at once, and lie on the host.

mod line_search;

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::Arc;

use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::count;
use crate::memory::{try_collect, try_with_capacity};
use crate::module::{Module, Slot, slots, try_value_and_grad};
use crate::tensor::{Tensor, on_cpu};

/// The limited-memory BFGS method, for smooth losses that are the same on every call: full batches, and no dropout.
///
/// It calls the loss itself, many times in a step, so it is no [`Optimizer`](super::Optimizer). It updates no buffers, and
/// checkpoints do not save what it remembers.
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
    /// The slots that `pairs` belong to.
    slots: Vec<u64>,
    /// Oldest first.
    pairs: VecDeque<Arc<Pair>>,
}

crate::opaque::debug_as_name!([] Lbfgs);

#[derive(Clone, Copy)]
struct Tolerances {
    gradient: f64,
    change: f64,
}

/// One move, and what it did to the gradient.
struct Pair {
    moved: Vec<f32>,
    change: Vec<f32>,
    /// Their dot product.
    curvature: f64,
}

/// The loss and its gradient at some weights.
struct Point {
    weights: Vec<f32>,
    loss: f64,
    gradient: Vec<f32>,
}

type Evaluate<'a> = dyn FnMut(Vec<f32>) -> Result<Point> + 'a;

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
        let mut evaluate = |weights: Vec<f32>| {
            set(&trained, &weights)?;
            let (value, mut grads) = try_value_and_grad(&*model, site, |model| Ok(loss(model)))?;
            if !trained.is_empty() && grads.entries.iter().all(|entry| entry.gradient.is_none()) {
                return Err(Error::nothing_to_train());
            }
            grads.eval()?;
            let entries =
                grads.entries.iter().filter(|entry| trained.iter().any(|slot| slot.id == entry.slot));
            let gradients = entries
                .zip(&originals)
                .map(|(entry, like)| entry.gradient.clone().unwrap_or_else(|| like.zeros_like()));
            Ok(Point {
                weights,
                loss: value.item()?.into(),
                gradient: joined(&gradients.collect::<Vec<_>>())?,
            })
        };
        let mut next = self.clone();
        next.slots = trained.iter().map(|slot| slot.id).collect();
        if next.slots != self.slots {
            next.pairs.clear();
        }
        let outcome = joined(&originals).and_then(|weights| next.minimize(weights, &mut evaluate));
        match outcome.and_then(|end| set(&trained, &end.weights).map(|()| end.loss)) {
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

    fn minimize(&mut self, weights: Vec<f32>, evaluate: &mut Evaluate) -> Result<Point> {
        let Tolerances { gradient: flat, change: negligible } = self.tolerances;
        Error::check_not_negative("the learning rate", self.fixed_rate.unwrap_or(1.0))?;
        [flat, negligible]
            .into_iter()
            .try_for_each(|tolerance| Error::check_not_negative("a tolerance", tolerance))?;
        let mut here = evaluate(weights)?.finite()?;
        for _ in 0..self.max_iterations {
            let direction = self.direction(&here.gradient)?;
            if largest(&here.gradient) <= flat || dot(&here.gradient, &direction) > -negligible {
                break;
            }
            // Until a curvature is known, the gradient's size says nothing of how far to go.
            let size: f64 = here.gradient.iter().map(|&x| f64::from(x.abs())).sum();
            let length = if self.pairs.is_empty() { size.recip().min(1.0) } else { 1.0 };
            let mut at = |length: f64| evaluate(plus(&here.weights, length, &direction)?);
            let found = match self.fixed_rate {
                Some(rate) => Some(at(length * rate)?.finite()?),
                None => line_search::search(&here, &direction, length, &mut at)?,
            };
            let Some(there) = found else { break };
            let moved = plus(&there.weights, -1.0, &here.weights)?;
            let has_settled = largest(&moved) <= negligible || (there.loss - here.loss).abs() < negligible;
            self.remember(moved, plus(&there.gradient, -1.0, &here.gradient)?);
            here = there;
            if has_settled {
                break;
            }
        }
        Ok(here)
    }

    /// A move along which the loss does not curve upwards would spoil the estimate, and is left out.
    fn remember(&mut self, moved: Vec<f32>, change: Vec<f32>) {
        let curvature = dot(&moved, &change);
        if curvature > 1e-10 {
            self.pairs.push_back(Arc::new(Pair { moved, change, curvature }));
        }
        self.pairs.drain(..self.pairs.len().saturating_sub(self.history));
    }

    /// Minus the gradient, times the estimate of the inverse Hessian: Nocedal's two-loop recursion.
    fn direction(&self, gradient: &[f32]) -> Result<Vec<f32>> {
        let mut direction = try_collect(gradient.iter().map(|x| -x))?;
        let mut shares = Vec::new();
        for pair in self.pairs.iter().rev() {
            let share = dot(&pair.moved, &direction) / pair.curvature;
            add(&mut direction, -share, &pair.change);
            shares.push(share);
        }
        let scale =
            self.pairs.back().map_or(1.0, |newest| newest.curvature / dot(&newest.change, &newest.change));
        direction.iter_mut().for_each(|x| *x *= scale as f32);
        for (pair, share) in self.pairs.iter().zip(shares.into_iter().rev()) {
            let correction = share - dot(&pair.change, &direction) / pair.curvature;
            add(&mut direction, correction, &pair.moved);
        }
        Ok(direction)
    }
}

impl Point {
    fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.gradient.iter().all(|x| x.is_finite())
    }

    fn finite(self) -> Result<Self> {
        if self.is_finite() { Ok(self) } else { Err(Error::non_finite_gradients()) }
    }
}

fn joined(nodes: &[Node]) -> Result<Vec<f32>> {
    let mut all = try_with_capacity(nodes.iter().map(Node::len).sum())?;
    for node in nodes {
        all.extend_from_slice(&node.array()?.dense()?);
    }
    Ok(all)
}

fn set(slots: &[Arc<Slot>], mut weights: &[f32]) -> Result<()> {
    for slot in slots {
        let shape = slot.shape();
        let own = weights.split_off(..count(&shape)).expect("there is a weight for each element");
        let new = slot.prepared(&on_cpu(Array::from_vec(try_collect(own.iter().copied())?, &shape)))?;
        *slot.lock() = new;
    }
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn largest(x: &[f32]) -> f64 {
    x.iter().fold(0.0, |largest, &x| f64::from(x.abs()).max(largest))
}

fn add(sum: &mut [f32], factor: f64, term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor as f32 * term);
}

fn plus(start: &[f32], factor: f64, term: &[f32]) -> Result<Vec<f32>> {
    let mut sum = try_collect(start.iter().copied())?;
    add(&mut sum, factor, term);
    Ok(sum)
}
