//! Stochastic gradient descent.

use super::step::{Stepper, common_settings, number};
use crate::error::Result;
use crate::module::{Grads, Module};

/// Stochastic gradient descent: `weights -= learning_rate * gradient`.
#[derive(Clone)]
pub struct Sgd {
    stepper: Stepper,
}

impl Sgd {
    /// With no clipping.
    pub fn new(learning_rate: f64) -> Self {
        Self { stepper: Stepper::new(learning_rate) }
    }

    common_settings!();

    /// Updates `model`.
    ///
    /// # Errors
    /// If the step is [refused](super), a setting is out of range, or evaluation fails. Then nothing has changed.
    pub fn step<M: Module + ?Sized>(&mut self, model: &mut M, grads: Grads) -> Result<()> {
        let rate = number(self.learning_rate());
        self.stepper
            .step(model, grads, &mut |weights, gradient, _| (weights.sub(gradient.mul(&rate)), Vec::new()))
    }
}
