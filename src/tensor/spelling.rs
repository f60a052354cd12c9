//! The same tensor under another type. No element is read or copied.

use std::ops::Deref;

use super::Tensor;
use super::raw::Raw;
use crate::ir::Element;
use crate::shape;
use crate::shape::class::NoFormula;
use crate::shape::{
    At, AxisWindow, Dim, Flat, Half, Prod, Quot, Same, SameShape, Shape, Simplify, SimplifyShape, Span, Sum,
    Transposed, Windows, With, check,
};

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The same tensor with the arithmetic in its shape worked out: `Quot<192, 6>` as `32`, or the output of a padded
    /// convolution as its input. Ops and layers do not need it. Where a signature states the shape, `into` does the
    /// same, and takes generic axes too.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let conv = Conv1d::<2, 2, 3, 1, 1>::new(&mut Rng::new(0));
    /// let mut x = Tensor::<shape![2, 9]>::zeros();
    /// for _ in 0..3 {
    ///     x = conv.forward(&x).simplify();
    /// }
    /// ```
    #[track_caller]
    pub fn simplify<R: Shape>(&self) -> Tensor<R, T>
    where
        S: SimplifyShape<Out = R>,
    {
        Tensor::wrap(self.node().clone())
    }

    /// [`simplify`](Self::simplify) for one axis, where others are generic.
    #[track_caller]
    pub fn simplify_axis<const AXIS: isize>(&self) -> Tensor<With<S, AXIS, <S::Dim as Simplify>::Out>, T>
    where
        S: At<AXIS, Dim: Simplify>,
    {
        Tensor::wrap(self.node().clone())
    }

    /// The same sizes, spelt as `R`, for formulas that the type checker cannot compare: those in generic dims, or in
    /// sizes outside its table.
    ///
    /// The build fails unless each axis keeps its size, so no named dim is renamed or moved. Divisions are taken to
    /// leave no remainder.
    #[track_caller]
    pub fn respell<R: Shape>(&self) -> Tensor<R, T> {
        const { check::require([check::respell(S::AXES, R::AXES)]) };
        Tensor::checked(Raw::fitted("respell", self.node().clone(), R::AXES))
    }

    /// The same tensor with `D` as the dim of one axis: `x.rename::<1, Keys>()`. The others stay as they are.
    ///
    /// A constant must be the axis's size, which is checked at build if the types tell.
    ///
    /// # Panics
    /// If the axis has another size than a constant `D`, or than another axis `D` of this tensor.
    #[track_caller]
    pub fn rename<const AXIS: isize, D: Dim>(&self) -> Tensor<With<S, AXIS, D>, T>
    where
        S: At<AXIS>,
    {
        const { check::require([check::equal(S::Dim::SIZE, D::SIZE, "cannot rename an axis of # to one of #")]) };
        Tensor::checked(self.raw.renamed(AXIS, D::AXIS, With::<S, AXIS, D>::AXES))
    }

    /// The same sizes, under any names `R`. Prefer `into`, [`respell`](Self::respell) and [`rename`](Self::rename),
    /// which check more.
    ///
    /// Constant axes are checked at build or at run time. A named dim takes whatever size is in its place.
    #[track_caller]
    pub fn fit<R: Shape>(&self) -> Tensor<R, T> {
        const { check::require([check::fit(S::AXES, R::AXES)]) };
        Tensor::checked(Raw::fitted("fit", self.node().clone(), R::AXES))
    }
}

/// `into` gives a tensor the constants or names that its formulas work out to.
///
/// One impl for all equal shapes would overlap `From<T> for T`. So there is one for each formula at each place, which
/// is the last axis that changes.
macro_rules! conversions {
    ($([$($generics:tt)*] $formula:ty;)*) => {$(
        conversions!(@places [$($generics)*] $formula: [] [X1] [X1 X2] [X1 X2 X3] [X1 X2 X3 X4] [X1 X2 X3 X4 X5]);
    )*};
    (@places $generics:tt $formula:ty: $([$($later:ident)*])*) => {$(
        conversions!(@one $generics $formula: $($later)*);
    )*};
    (@one [$($generics:tt)*] $formula:ty: $($later:ident)*) => {
        #[doc(hidden)]
        impl<P: Shape, Q: Shape + SameShape<P>, D: NoFormula + Same<$formula>, $($later: Dim,)* T: Element, $($generics)*>
            From<Tensor<shape![..P, $formula, $($later),*], T>> for Tensor<shape![..Q, D, $($later),*], T>
        {
            #[track_caller]
            fn from(tensor: Tensor<shape![..P, $formula, $($later),*], T>) -> Self {
                tensor.fit()
            }
        }
    };
}
conversions! {
    [A: Dim, B: Dim] Sum<A, B>;
    [A: Dim, B: Dim] Prod<A, B>;
    [A: Dim, B: Dim] Quot<A, B>;
    [A: Dim] Half<A>;
    [A: Dim] Flat<A>;
    [const START: usize, const END: usize, const STEP: usize] Span<START, END, STEP>;
    [A: Dim, K: Dim, W: AxisWindow] Windows<A, K, W>;
    [A: Dim, K: Dim, W: AxisWindow, const EXTRA: usize] Transposed<A, K, W, EXTRA>;
}

/// A tensor of the shape `S`. As the type of an argument, `&impl TensorOf<S>` takes what `&Tensor<S>` takes, and for
/// any other tensor has an error that shows both shapes in its first line, in place of "mismatched types".
#[diagnostic::on_unimplemented(
    message = "expected a tensor of the shape `{S}` and of `{T}`, found `{Self}`",
    note = "this takes the exact type: `.rename::<AXIS, _>()` gives an axis the dim that is wanted, if it has that size"
)]
pub trait TensorOf<S, T = f32> {
    /// The tensor.
    fn tensor(&self) -> &Tensor<S, T>;
}

#[diagnostic::do_not_recommend]
impl<S, T> TensorOf<S, T> for Tensor<S, T> {
    fn tensor(&self) -> &Self {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<S, T, X: Deref<Target: TensorOf<S, T>>> TensorOf<S, T> for X {
    fn tensor(&self) -> &Tensor<S, T> {
        X::Target::tensor(self)
    }
}
