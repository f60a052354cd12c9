//! What makes one optimizer differ from another.

use super::formula::BuiltIn;
use crate::error::Result;
use crate::tensor::DynTensor;

/// How one parameter is updated. [`Optimizer::with_rule`](super::Optimizer::with_rule) makes an optimizer of it.
///
/// ```
/// # use shapewise::prelude::*;
/// struct Adagrad;
///
/// impl UpdateRule for Adagrad {
///     fn name(&self) -> &str {
///         "adagrad"
///     }
///
///     fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
///         vec![("sum", Tensor::zeros_sized(Sizes::any(sizes)))]
///     }
///
///     fn update(&self, step: &Step, weights: &DynTensor, gradient: &DynTensor, state: &mut [DynTensor]) -> DynTensor {
///         state[0] = &state[0] + gradient.square();
///         weights - gradient * step.learning_rate as f32 / (state[0].sqrt() + 1e-10)
///     }
/// }
///
/// let mut w = Param::new(Tensor::new([1f32, 2.]));
/// let (_, grads) = value_and_grad(&w, |w| w.tensor().square().sum_all());
/// Optimizer::with_rule(Adagrad, 0.5).step(&mut w, grads)?;
/// assert_eq!(w.tensor().to_vec()?, [0.5, 1.5]);
/// # Ok::<(), Error>(())
/// ```
pub trait UpdateRule {
    /// A checkpoint keeps it, and is refused by a rule of another name.
    fn name(&self) -> &str;

    /// The weight decay until [`Optimizer::weight_decay`](super::Optimizer::weight_decay) sets another.
    fn default_weight_decay(&self) -> f64 {
        0.0
    }

    /// What the rule remembers of a parameter of these sizes before its first step, with a name for each tensor.
    /// All that changes from step to step belongs here, since this is what checkpoints save.
    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        let _ = sizes;
        Vec::new()
    }

    /// Checks the rule's own settings before each step.
    ///
    /// # Errors
    /// If one is out of range. The step is then refused.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it can update a parameter of these sizes. If not, the step is refused with that parameter's path.
    fn accepts(&self, sizes: &[usize]) -> bool {
        let _ = sizes;
        true
    }

    /// Builds the new weights, and replaces the tensors in `state` by new ones of the same shapes. The gradient is
    /// clipped already. For parameters of one shape, its matmuls are batched.
    ///
    /// A compiled step calls it on stand-ins, only to learn its numbers and whether its graph is still the same. Reading a
    /// value here works, but the update is then built for each step, and runs in several plans.
    fn update(
        &self,
        step: &Step,
        weights: &DynTensor,
        gradient: &DynTensor,
        state: &mut [DynTensor],
    ) -> DynTensor;

    #[doc(hidden)]
    fn built_in(&self) -> Option<BuiltIn<'_>> {
        None
    }
}

impl<R: UpdateRule + ?Sized> UpdateRule for Box<R> {
    fn name(&self) -> &str {
        R::name(self)
    }

    fn default_weight_decay(&self) -> f64 {
        R::default_weight_decay(self)
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        R::initial_state(self, sizes)
    }

    fn check(&self) -> Result<()> {
        R::check(self)
    }

    fn accepts(&self, sizes: &[usize]) -> bool {
        R::accepts(self, sizes)
    }

    fn update(
        &self,
        step: &Step,
        weights: &DynTensor,
        gradient: &DynTensor,
        state: &mut [DynTensor],
    ) -> DynTensor {
        R::update(self, step, weights, gradient, state)
    }

    fn built_in(&self) -> Option<BuiltIn<'_>> {
        R::built_in(self)
    }
}

/// The settings for one update of one parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// That of the parameter's group, scaled by the schedule.
    pub learning_rate: f64,
    /// That of the parameter's group. Applying it is up to the rule.
    pub weight_decay: f64,
    /// Which update of this parameter it is, from 1.
    pub count: u64,
    /// How many matrices lie one below the other in the parameter: one for each expert of a mixture, and otherwise 1.
    pub matrices: usize,
}
