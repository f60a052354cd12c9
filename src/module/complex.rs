//! Complex parameters.

use super::Param;
use crate::Module;
use crate::shape::Shape;
use crate::tensor::Complex;

/// Trainable complex values: two real parameters, with the paths `re` and `im`. An optimizer treats them as any others.
#[derive(Debug, Module)]
pub struct ComplexParam<S> {
    /// The real part.
    pub re: Param<S>,
    /// The imaginary part.
    pub im: Param<S>,
}

impl<S: Shape> ComplexParam<S> {
    /// Starts from `value`.
    pub fn new(value: Complex<S>) -> Self {
        Self { re: Param::new(value.re), im: Param::new(value.im) }
    }

    /// Its current value, as [`Param::tensor`] gives it.
    #[track_caller]
    pub fn tensor(&self) -> Complex<S> {
        Complex { re: self.re.tensor(), im: self.im.tensor() }
    }
}

impl<S> Clone for ComplexParam<S> {
    fn clone(&self) -> Self {
        Self { re: self.re.clone(), im: self.im.clone() }
    }
}
