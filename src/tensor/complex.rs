//! Complex tensors, as pairs of real ones.

use std::{fmt, ops};

use super::raw::Raw;
use super::tensors::Nodes;
use super::{Examples, Operand, Tensor, Tensors, shape_error};
use crate::backend::Device;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Element, Float};
use crate::shape::{At, Both, Broadcast, Concat, Dim, DimAt, Matmul, Shape, Size, With, check};

/// Complex values of shape `S`: a real and an imaginary tensor of `T`.
///
/// All that it does is a formula in those two, so it fuses, has gradients and runs on every device. The gradient of a real loss
/// holds the derivatives by the two parts, as in PyTorch. `+`, `-`, `*` and `/` broadcast, and on the right they also take a real
/// tensor or a number.
///
/// ```
/// # use shapewise::prelude::*;
/// let z = Complex::new(Tensor::new([3.0f32, 0.0]), Tensor::new([4.0f32, 1.0]));
/// assert_eq!(z.abs().to_vec()?, [5.0, 1.0]);
/// assert_eq!((&z * z.conj()).re.to_vec()?, [25.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Complex<S, T = f32> {
    /// The real part.
    #[doc(alias = "real")]
    pub re: Tensor<S, T>,
    /// The imaginary part, which has the same sizes.
    #[doc(alias = "imag")]
    pub im: Tensor<S, T>,
}

impl<S: Shape, T: Float> Complex<S, T> {
    /// `re + i im`. `Complex::from(re)` has no imaginary part.
    ///
    /// # Panics
    /// If their run-time sizes differ.
    #[track_caller]
    pub fn new(re: Tensor<S, T>, im: Tensor<S, T>) -> Self {
        match shape_error::report(re.raw.pairs_with("Complex::new", &im.raw)) {
            Some(()) => Self { re, im },
            None => Self::from(re),
        }
    }

    /// `abs e^(i angle)`
    #[track_caller]
    pub fn polar(abs: &Tensor<S, T>, angle: &Tensor<S, T>) -> Self {
        Self { re: abs * angle.cos(), im: abs * angle.sin() }
    }

    /// The conjugate, `re - i im`.
    #[track_caller]
    pub fn conj(&self) -> Self {
        Self { re: self.re.clone(), im: -&self.im }
    }

    /// The magnitude, with no overflow on the way. At 0 its gradient is 0.
    #[track_caller]
    pub fn abs(&self) -> Tensor<S, T> {
        let (scale, [re, im]) = self.normalized();
        let is_zero = re.eq(0.0).min(im.eq(0.0));
        let root = re.square().add(im.square()).except_where(&is_zero, 1.0).sqrt();
        Tensor::wrap(root.mul(scale).except_where(&is_zero, 0.0).cast(T::DTYPE))
    }

    /// `re² + im²`, as in a power spectrum.
    #[track_caller]
    pub fn abs_squared(&self) -> Tensor<S, T> {
        self.re.square() + self.im.square()
    }

    /// The phase, from -π to π.
    #[doc(alias = "arg")]
    #[track_caller]
    pub fn angle(&self) -> Tensor<S, T> {
        self.im.atan2(&self.re)
    }

    /// `e^self`
    #[track_caller]
    pub fn exp(&self) -> Self {
        Self::polar(&self.re.exp(), &self.im)
    }

    /// The principal logarithm.
    #[track_caller]
    pub fn log(&self) -> Self {
        Self { re: self.abs().log(), im: self.angle() }
    }

    /// `1 / self`, with no overflow on the way.
    #[track_caller]
    pub fn recip(&self) -> Self {
        let (scale, [re, im]) = self.normalized();
        let squares = re.square().add(im.square());
        let part = |part: Node| Tensor::wrap(part.div(&squares).div(&scale).cast(T::DTYPE));
        Self { re: part(re), im: part(im.neg()) }
    }

    /// A scale, and the widened parts over it, whose squares neither overflow nor vanish.
    #[track_caller]
    fn normalized(&self) -> (Node, [Node; 2]) {
        // Any scale gives the same results, so it needs no gradient.
        let larger = self.re.detach().abs().maximum(self.im.detach().abs()).node().widened();
        let scale = larger.only_where(&larger.gt(0.0).min(larger.is_finite()), 1.0);
        let parts = [&self.re, &self.im].map(|part| part.node().widened().div(&scale));
        (scale, parts)
    }

    /// `linear` of each part. That is right for whatever moves or adds elements: `z.map(|part| part.sum::<0>())`, a slice, a
    /// transpose, padding with zeros, a cast, or a product with a real matrix.
    pub fn map<R: Shape, U: Float>(&self, linear: impl Fn(&Tensor<S, T>) -> Tensor<R, U>) -> Complex<R, U> {
        Complex { re: linear(&self.re), im: linear(&self.im) }
    }

    /// The complex form of a product of real tensors, such as an `einsum!` or a convolution. It calls `bilinear` four times.
    pub fn product<Q: Shape, R: Shape>(
        &self,
        other: &Complex<Q, T>,
        bilinear: impl Fn(&Tensor<S, T>, &Tensor<Q, T>) -> Tensor<R, T>,
    ) -> Complex<R, T> {
        Complex {
            re: bilinear(&self.re, &other.re) - bilinear(&self.im, &other.im),
            im: bilinear(&self.re, &other.im) + bilinear(&self.im, &other.re),
        }
    }

    /// As [`Tensor::matmul`]. Neither side is conjugated.
    #[track_caller]
    pub fn matmul<R: Shape>(&self, other: &Complex<R, T>) -> Complex<<S as Matmul<R>>::Out, T>
    where
        S: Matmul<R>,
    {
        // Not through `product`, since a closure would hide the caller's line from a shape error.
        Complex {
            re: self.re.matmul(&other.re) - self.im.matmul(&other.im),
            im: self.re.matmul(&other.im) + self.im.matmul(&other.re),
        }
    }

    /// As [`Tensor::narrow`]: `L` elements of an axis, such as the lowest frequencies.
    #[track_caller]
    pub fn narrow<const AXIS: isize, L: Dim>(&self, start: usize) -> Complex<With<S, AXIS, L>, T>
    where
        S: At<AXIS>,
    {
        const {
            check::require([
                check::constant("narrow", L::AXIS),
                check::narrow(L::SIZE, DimAt::<S, AXIS>::SIZE),
            ])
        };
        self.narrow_sized::<AXIS, L>(start, Size::constant())
    }

    /// [`narrow`](Self::narrow) to a run-time size.
    #[track_caller]
    pub fn narrow_sized<const AXIS: isize, L: Dim>(
        &self,
        start: usize,
        len: Size<L>,
    ) -> Complex<With<S, AXIS, L>, T>
    where
        S: At<AXIS>,
    {
        Complex {
            re: self.re.narrow_sized::<AXIS, L>(start, len),
            im: self.im.narrow_sized::<AXIS, L>(start, len),
        }
    }

    /// The same values on `device`.
    ///
    /// # Errors
    /// As for [`Tensor::to_device`].
    pub fn to_device(&self, device: Device) -> Result<Self> {
        super::eval(self)?;
        Ok(Self { re: self.re.to_device(device)?, im: self.im.to_device(device)? })
    }
}

impl<S: Shape, T: Float> From<Tensor<S, T>> for Complex<S, T> {
    #[track_caller]
    fn from(re: Tensor<S, T>) -> Self {
        Self { im: Tensor::wrap(re.node().zeros_like()), re }
    }
}

/// An operator for each way to pass its sides: with a complex value on the right, and then with a real one.
macro_rules! operator {
    ($operator:ident $method:ident: |$a:ident, $b:ident| $complex:expr, $real:expr) => {
        operator!(@left Complex<S, T>, $operator $method |$a, $b| $complex, $real);
        operator!(@left &Complex<S, T>, $operator $method |$a, $b| $complex, $real);
    };
    (@left $left:ty, $operator:ident $method:ident |$a:ident, $b:ident| $complex:expr, $real:expr) => {
        operator!(@impl [R: Shape] R, $left, Complex<R, T>, $operator $method |$a, $b| $complex);
        operator!(@impl [R: Shape] R, $left, &Complex<R, T>, $operator $method |$a, $b| $complex);
        operator!(@impl [R: Shape] R, $left, Tensor<R, T>, $operator $method |$a, $b| $real);
        operator!(@impl [R: Shape] R, $left, &Tensor<R, T>, $operator $method |$a, $b| $real);
        operator!(@impl [] (), $left, T, $operator $method |$a, $b| $real);
    };
    (@impl [$($generics:tt)*] $shape:ty, $left:ty, $right:ty, $operator:ident $method:ident |$a:ident, $b:ident| $parts:expr) => {
        #[allow(clippy::suspicious_arithmetic_impl, reason = "a quotient is a product with the reciprocal")]
        impl<S: Shape + Broadcast<$shape>, T: Float, $($generics)*> ops::$operator<$right> for $left {
            type Output = Complex<Both<S, $shape>, T>;

            #[track_caller]
            fn $method(self, $b: $right) -> Self::Output {
                let $a = self;
                let (re, im) = $parts;
                Complex { re, im }
            }
        }
    };
}

/// A real operand as a tensor, which can be used twice.
fn tensor_of<T: Float, R: Operand<T>>(operand: R) -> Tensor<R::Shape, T> {
    Tensor::wrap(operand.raw().node.clone())
}

/// `(re, im)`, where `im` may lack the axes along which `re` has been broadcast.
#[track_caller]
fn with_same_sizes<S: Shape, R: Shape, T: Float>(
    re: Tensor<R, T>,
    im: &Tensor<S, T>,
) -> (Tensor<R, T>, Tensor<R, T>) {
    let im = Tensor::checked(im.raw.expand(re.node().shape()));
    (re, im)
}

operator!(Add add: |a, b| (&a.re + &b.re, &a.im + &b.im), with_same_sizes(&a.re + b, &a.im));
operator!(Sub sub: |a, b| (&a.re - &b.re, &a.im - &b.im), with_same_sizes(&a.re - b, &a.im));
operator!(Mul mul: |a, b| (&a.re * &b.re - &a.im * &b.im, &a.re * &b.im + &a.im * &b.re), {
    let b = tensor_of::<T, _>(b);
    (&a.re * &b, &a.im * &b)
});
operator!(Div div: |a, b| {
    let quotient = a * b.recip();
    (quotient.re, quotient.im)
}, {
    let b = tensor_of::<T, _>(b);
    (&a.re / &b, &a.im / &b)
});

impl<S: Shape, T: Float> ops::Neg for &Complex<S, T> {
    type Output = Complex<S, T>;

    #[track_caller]
    fn neg(self) -> Complex<S, T> {
        Complex { re: -&self.re, im: -&self.im }
    }
}

impl<S: Shape, T: Float> ops::Neg for Complex<S, T> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        -&self
    }
}

impl<S: Shape, T: Element> Tensors for Complex<S, T> {
    type Owned = Self;
    type Prefixed<P: Shape> = Complex<Concat<P, S>, T>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self {
        Self { re: self.re.map_raw(change), im: self.im.map_raw(change) }
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        Complex { re: nodes.next(), im: nodes.next() }
    }
}

#[diagnostic::do_not_recommend]
impl<S: At<0>, T: Element> Examples for Complex<S, T> {
    type Batch = S::Dim;
    type Example = Complex<S::Without, T>;

    fn example(&self, nodes: &mut Nodes) -> Self::Example {
        Complex { re: nodes.next(), im: nodes.next() }
    }
}

impl<S, T> Clone for Complex<S, T> {
    fn clone(&self) -> Self {
        Self { re: self.re.clone(), im: self.im.clone() }
    }
}

impl<S: Shape, T: Element> fmt::Debug for Complex<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Complex").field("re", &self.re).field("im", &self.im).finish()
    }
}
