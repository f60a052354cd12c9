//! Dropout.

use crate::graph::Key;
use crate::module::Stream;
use crate::shape::Shape;
use crate::tensor::raw;
use crate::tensor::shape_error;
use crate::{Float, Forward, Mode, Module, Rng, Tensor};

/// In training mode, zeros each element at random and scales up the rest. In evaluation mode it does nothing.
///
/// The mask is never stored: the kernels of both passes compute it from a key. A clone draws masks of its own.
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
        shape_error::report(raw::require_share("Dropout", "the rate", rate));
        Self { rate, stream: Stream::new(rng), mode: Mode::default() }
    }

    /// The rate and a new key, if anything is to be dropped.
    pub(super) fn draw(&self) -> Option<(f64, Key)> {
        (self.rate != 0.0 && self.mode.is_training()).then(|| (self.rate, self.stream.key()))
    }
}

impl<S: Shape, T: Float> Forward<Tensor<S, T>> for Dropout {
    type Output = Tensor<S, T>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S, T>) -> Tensor<S, T> {
        let Some((rate, key)) = self.draw() else { return x.clone() };
        Tensor::wrap(key.dropout(x.node(), rate))
    }
}
