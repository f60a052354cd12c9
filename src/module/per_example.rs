//! The gradients of a model for each example of a batch.

use std::marker::PhantomData;
use std::panic::Location;

use super::grads::{Entry, gradient_of, record};
use super::{Grads, Module, Param, Trainable};
use crate::graph::{self, Node};
use crate::shape::{Concat, Dim, Shape};
use crate::tensor::vmap::map_examples;
use crate::tensor::{raw, shape_error};
use crate::{Examples, Result, Tensor, TensorOf, shape};

const OP: &str = "per_example_grads";

/// The loss of each of `examples`, and its gradient for each parameter: [`vmap`](crate::vmap) of
/// [`value_and_grad`](crate::value_and_grad).
///
/// ```
/// # use shapewise::{per_example_grads, prelude::*};
/// let mut model = Linear::<4, 3>::new(&mut Rng::new(0));
/// let (x, labels) = (Tensor::<shape![2, 4]>::ones(), Tensor::new([0u32, 2]));
/// let (_losses, grads) = per_example_grads(&model, (&x, &labels), |m, (x, label)| cross_entropy(&m.forward(x), label));
/// let _: Tensor<shape![2, 3, 4]> = grads.get(&model.weight).unwrap();
///
/// // The mean of the gradients, each clipped to a norm of 1.
/// let clipped = grads.weighted_sum(&((1.0 / grads.norms()).minimum(1.0) / 2.0));
/// Sgd::new(0.1).step(&mut model, clipped)?;
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// As `vmap`, or if `loss` would update a buffer, as a `BatchNorm` does in training mode.
#[track_caller]
pub fn per_example_grads<M: Module + ?Sized, X: Examples>(
    model: &M,
    examples: X,
    loss: impl FnOnce(&M, &X::Example) -> Tensor<()>,
) -> (Tensor<shape![X::Batch]>, ExampleGrads<X::Batch>) {
    let site = Location::caller();
    let (mut grads, mut batches) = map_examples(OP, &examples, |example| {
        let (loss, (), grads) = record(model, site, |model| (loss(model, example), ()));
        let gradients = grads.entries.iter().filter_map(|entry| entry.gradient.clone());
        let listed = gradients.chain([loss.raw.node]).collect();
        (grads, listed)
    });
    if !grads.blends.is_empty() {
        let advice = "use `GroupNorm` in place of `BatchNorm`, or `set_training(false)`";
        shape_error::report::<()>(raw::fail(
            OP,
            format_args!("single examples cannot update a buffer: {advice}"),
        ));
    }
    let losses = batches.pop().expect("the loss is listed");
    let gradients = grads.entries.iter_mut().filter_map(|entry| entry.gradient.as_mut());
    gradients.zip(batches).for_each(|(gradient, batch)| *gradient = batch);
    (Tensor::wrap(losses.clone()), ExampleGrads { entries: grads.entries, losses, batch: PhantomData })
}

/// A gradient of each parameter for each of `N` examples.
#[derive(Clone)]
pub struct ExampleGrads<N> {
    entries: Vec<Entry>,
    losses: Node,
    batch: PhantomData<fn() -> N>,
}

crate::opaque::debug_as_name!([N] ExampleGrads<N>);

impl<N: Dim> ExampleGrads<N> {
    /// Those of one parameter. `None` if it is frozen or the loss ignores it.
    pub fn get<S: Shape, T: Trainable>(
        &self,
        param: &Param<S, T>,
    ) -> Option<Tensor<Concat<shape![N], S>, T>> {
        gradient_of(&self.entries, param).map(Tensor::wrap)
    }

    /// The norm of each example's gradient, over all parameters.
    #[track_caller]
    pub fn norms(&self) -> Tensor<shape![N]> {
        let squares =
            |gradient: &Node| gradient.square().sum(&gradient.all_axes()[1..]).reshape(self.losses.shape());
        let total = self
            .gradients()
            .map(squares)
            .fold(self.losses.zeros_like(), |total, term| total.add(term.cast(total.dtype())));
        Tensor::wrap(total.sqrt())
    }

    /// The sum of the examples' gradients, each times its weight, for an optimizer's step.
    ///
    /// # Panics
    /// If there is not one weight for each example.
    #[track_caller]
    pub fn weighted_sum(&self, weights: &impl TensorOf<shape![N]>) -> Grads {
        let weights = weights.tensor();
        let examples = self.losses.len();
        assert!(
            weights.len() == examples,
            "weighted_sum: there are {examples} examples, but {} weights",
            weights.len()
        );
        let sum = |gradient: &Node| {
            let weights = weights.node().regroup(1..1, &vec![1; gradient.rank() - 1]);
            gradient.mul(weights.cast(gradient.dtype())).sum(&[0]).squeeze(&[0])
        };
        let entry = |entry: &Entry| Entry { gradient: entry.gradient.as_ref().map(sum), ..entry.clone() };
        Grads {
            entries: self.entries.iter().map(entry).collect(),
            blends: Vec::new(),
            divisors: Vec::new(),
            losses: vec![self.losses.clone()],
        }
    }

    /// Computes the losses and all gradients now, in one plan.
    ///
    /// # Errors
    /// As for [`Tensor::eval`].
    pub fn eval(&self) -> Result<()> {
        graph::evaluate(&self.gradients().chain([&self.losses]).collect::<Vec<_>>())
    }

    fn gradients(&self) -> impl Iterator<Item = &Node> {
        self.entries.iter().filter_map(|entry| entry.gradient.as_ref())
    }
}
