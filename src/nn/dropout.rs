//! Dropout.

use crate::module::Stream;
use crate::shape::Shape;
use crate::tensor::misfit;
use crate::tensor::raw;
use crate::{Float, Forward, Mode, Module, Rng, Tensor};

/// In training mode, zeros each element at random and scales up the rest. In evaluation mode it does nothing.
///
/// The mask is never stored: the kernels of both passes compute it from a key.
#[derive(Module, Clone, Debug)]
pub struct Dropout {
    #[module(skip)]
    rate: f64,
    stream: Stream,
    mode: Mode,
}

impl Dropout {
    /// `rate` is the share of elements to drop.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[track_caller]
    pub fn new(rate: f64, rng: &mut Rng) -> Self {
        misfit::report(raw::require_share("Dropout", "the rate", rate));
        Self { rate, stream: Stream::new(rng), mode: Mode::default() }
    }
}

impl<S: Shape, T: Float> Forward<Tensor<S, T>> for Dropout {
    type Output = Tensor<S, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Tensor<S, T> {
        if self.rate == 0.0 || !self.mode.is_training() {
            return x.clone();
        }
        Tensor::wrap(self.stream.key().dropout(x.node(), self.rate))
    }
}
