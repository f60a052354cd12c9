//! A training step that is built once.

use std::panic::Location;

use super::Cluster;
use super::compiled::Compiled;
use crate::error::Result;
use crate::module::{Grads, Module};
use crate::optim::{Optimizer, UpdateRule};
use crate::tensor::{Rng, Tensor, Tensors};

/// The loss, its gradients and the optimizer's update, built once and called with new batches `X`.
///
/// It gives the bits that [`value_and_grad`](crate::value_and_grad) and [`Optimizer::step`] give, without building their
/// graph each time. Each set of sizes gets a graph of its own, for which the closure runs twice, and now and
/// then once more as a check.
///
/// ```
/// use shapewise::{prelude::*, train::TrainStep};
///
/// type Points = Tensor<shape![16, 2]>;
/// let rng = &mut Rng::new(0);
/// let (mut model, mut optimizer) = (Linear::<2, 2>::new(rng), AdamW::new(0.05));
/// let mut step = TrainStep::new(&mut model, &mut optimizer, |model, (x, y): &(Points, Points)| {
///     mse_loss(&model.forward(x), y)
/// });
/// for _ in 0..100 {
///     let x = Points::normal(rng);
///     let loss = step.call((&x, &x * 2.0))?;
///     println!("{}", loss.item()?);
/// }
/// assert_eq!(optimizer.steps(), 100);
/// # Ok::<(), Error>(())
/// ```
///
/// Weights, buffers, dropout masks, rates and step counts are new on each call. Whatever else is to change belongs in the
/// batch, as a tensor, and noise comes from [`with_rng`](Self::with_rng). A closure that reads a value, sets a parameter or
/// builds another graph on a later run makes the call an error. It runs again at calls 4, 8, 16 and 32, and at every 64th.
pub struct TrainStep<'a, 'f, M: ?Sized, R, X, Y = Tensor<()>> {
    model: &'a mut M,
    optimizer: &'a mut Optimizer<R>,
    /// With a lifetime of its own, or dropping the closure would keep the model borrowed to the end of the scope.
    compiled: Compiled<'f, M, X, Y>,
}

crate::opaque::debug_as_name!([M: ?Sized, R, X, Y] TrainStep<'_, '_, M, R, X, Y>);

impl<'a, 'f, M: Module + ?Sized, R: UpdateRule, X: Tensors<Owned = X>> TrainStep<'a, 'f, M, R, X> {
    /// A step on `loss`, which each call returns.
    #[track_caller]
    pub fn new(
        model: &'a mut M,
        optimizer: &'a mut Optimizer<R>,
        loss: impl Fn(&M, &X) -> Tensor<()> + Sync + 'f,
    ) -> Self {
        Self::with_results(model, optimizer, move |model, batch| {
            let loss = loss(model, batch);
            (loss.clone(), loss)
        })
    }
}

impl<'a, 'f, M, R, X, Y> TrainStep<'a, 'f, M, R, X, Y>
where
    M: Module + ?Sized,
    R: UpdateRule,
    X: Tensors<Owned = X>,
    Y: Tensors<Owned = Y>,
{
    /// `function` gives the loss, and beside it the tensors that each call is to return, such as the loss and an accuracy.
    #[track_caller]
    pub fn with_results(
        model: &'a mut M,
        optimizer: &'a mut Optimizer<R>,
        function: impl Fn(&M, &X) -> (Tensor<()>, Y) + Sync + 'f,
    ) -> Self {
        Self::with_rng(model, optimizer, Rng::new(0), move |model, batch, _| function(model, batch))
    }

    /// [`with_results`](Self::with_results) for a function that draws random tensors. Each call moves `rng` on as the
    /// function itself would, and [`rng`](Self::rng) gives it for a checkpoint.
    ///
    /// ```
    /// use shapewise::{prelude::*, train::TrainStep};
    ///
    /// type Points = Tensor<shape![16, 2]>;
    /// let (mut model, mut optimizer) = (Linear::<2, 2>::new(&mut Rng::new(0)), AdamW::new(0.05));
    /// let mut step = TrainStep::with_rng(&mut model, &mut optimizer, Rng::new(1), |model, x: &Points, rng| {
    ///     let noise = Points::normal(rng);
    ///     let loss = mse_loss(&model.forward(&(x + &noise)), &noise);
    ///     (loss.clone(), loss)
    /// });
    /// step.call(Points::ones())?;
    /// let progress = Progress::new(step.rng().clone());
    /// # assert_ne!(progress.rng, Rng::new(1));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn with_rng(
        model: &'a mut M,
        optimizer: &'a mut Optimizer<R>,
        rng: Rng,
        function: impl Fn(&M, &X, &mut Rng) -> (Tensor<()>, Y) + Sync + 'f,
    ) -> Self {
        Self { model, optimizer, compiled: Compiled::new(function, rng, Location::caller()) }
    }

    /// Takes a step on `batch`.
    ///
    /// # Errors
    /// If the closure cannot be compiled, or as for [`Optimizer::step`]. Then the weights and the optimizer are as they were.
    pub fn call(&mut self, batch: impl Tensors<Owned = X>) -> Result<Y> {
        self.compiled.step(self.model, self.optimizer, &batch)
    }

    /// Takes a step on the batches of all ranks, of which this rank's has so many `examples`. See [`Cluster::average`].
    ///
    /// # Errors
    /// As for that and for [`call`](Self::call).
    pub fn call_on(
        &mut self,
        cluster: &Cluster,
        batch: impl Tensors<Owned = X>,
        examples: usize,
    ) -> Result<Y> {
        if cluster.ranks() == 1 {
            return self.call(batch);
        }
        let (results, grads) = self.gradients(batch)?;
        self.apply(cluster.average(self.model, grads, examples)?).map(|()| results)
    }

    /// The first half of a step, for gradients that are to be accumulated or changed. They are evaluated, unless the
    /// optimizer [detects anomalies](Optimizer::detect_anomaly).
    ///
    /// # Errors
    /// If the closure cannot be compiled, or as for [`Tensor::eval`].
    pub fn gradients(&mut self, batch: impl Tensors<Owned = X>) -> Result<(Y, Grads)> {
        self.compiled.gradients_for(self.optimizer, self.model, &batch)
    }

    /// The second half.
    ///
    /// # Errors
    /// As for [`Optimizer::step`].
    pub fn apply(&mut self, grads: Grads) -> Result<()> {
        self.optimizer.step(self.model, grads)
    }

    /// The model, as for a checkpoint.
    pub fn model(&self) -> &M {
        self.model
    }

    /// The model to change, as for validation. The next call builds its graph again, and finds its plan if it is the same.
    pub fn model_mut(&mut self) -> &mut M {
        self.compiled.forget();
        self.model
    }

    /// The optimizer, as for a checkpoint.
    pub fn optimizer(&self) -> &Optimizer<R> {
        self.optimizer
    }

    /// The generator of [`with_rng`](Self::with_rng) as the calls have left it, as for a checkpoint's [`Progress`](super::Progress).
    pub fn rng(&self) -> &Rng {
        &self.compiled.rng
    }

    /// As [`Optimizer::set_learning_rate`].
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.optimizer.set_learning_rate(learning_rate);
    }
}
