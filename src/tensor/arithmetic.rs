//! Ops on two or three operands that broadcast: the operators, comparisons, logic and selection.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops;

use half::{bf16, f16};

use super::Tensor;
use super::raw::Raw;
use crate::graph::{BitOp, Node};
use crate::ir::{Binary, Element, Float, Index, Number, Scalar};
use crate::shape::compare::{Boxed, Unboxed};
use crate::shape::{Both, Broadcast, ExpandsTo, Shape, check};

/// What can stand beside a tensor of `T`: another, a reference to one, or one `T`.
#[diagnostic::on_unimplemented(
    message = "expected a tensor or a number of type `{T}`, found `{Self}`",
    note = "element types never mix: convert one side with `.cast::<{T}>()`"
)]
pub trait Operand<T> {
    /// Its shape. A number has no axes.
    type Shape: Shape;
    /// The shape of a result, beside a tensor of the shape `S`. For a number that is `S` itself, so inference can go
    /// back from the result, as `Param::new(Tensor::normal(rng) * 0.02)` needs.
    #[doc(hidden)]
    type Beside<S: Shape + Broadcast<Self::Shape>>: Boxed<Type = Both<S, Self::Shape>>;
    #[doc(hidden)]
    fn raw(&self) -> Cow<'_, Raw>;
    #[doc(hidden)]
    fn number(&self) -> Option<Scalar> {
        None
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Operand<T> for T {
    type Shape = ();
    type Beside<S: Shape> = PhantomData<S>;

    fn raw(&self) -> Cow<'_, Raw> {
        Cow::Owned(Raw::new(Node::scalar(self.to_scalar(), &[], T::DTYPE), <()>::AXES))
    }

    fn number(&self) -> Option<Scalar> {
        Some(self.to_scalar())
    }
}

macro_rules! tensor_operand {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<S: Shape, T: Element> Operand<T> for $type {
            type Shape = S;
            type Beside<Left: Shape + Broadcast<S>> = PhantomData<Both<Left, S>>;

            fn raw(&self) -> Cow<'_, Raw> {
                Cow::Borrowed(&self.raw)
            }
        }
    )*};
}
tensor_operand!(Tensor<S, T>, &Tensor<S, T>);

/// One operator, for a tensor and a reference to one on the left, and for each type of number there.
macro_rules! operator {
    ($bound:ident: $operator:ident $method:ident = $apply:ident($primitive:expr), $($number:ty)*) => {
        operator!(@left $bound, $operator, $method, $apply, $primitive, Tensor<S, T>);
        operator!(@left $bound, $operator, $method, $apply, $primitive, &Tensor<S, T>);
        $(
            operator!(@right $operator, $method, $apply, $primitive, $number, Tensor<S, $number>);
            operator!(@right $operator, $method, $apply, $primitive, $number, &Tensor<S, $number>);
        )*
    };
    (@left $bound:ident, $operator:ident, $method:ident, $apply:ident, $primitive:expr, $left:ty) => {
        impl<S: Shape + Broadcast<R::Shape>, T: $bound, R: Operand<T>> ops::$operator<R> for $left {
            type Output = Tensor<Unboxed<R::Beside<S>>, T>;

            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
                Tensor::checked(self.raw.$apply(stringify!($method), $primitive, &other.raw(), false))
            }
        }
    };
    (@right $operator:ident, $method:ident, $apply:ident, $primitive:expr, $number:ty, $right:ty) => {
        #[diagnostic::do_not_recommend]
        impl<S: Shape> ops::$operator<$right> for $number {
            type Output = Tensor<S, $number>;

            fn $method(self, other: $right) -> Self::Output {
                Tensor::checked(other.raw.$apply(stringify!($method), $primitive, &Operand::<$number>::raw(&self), true))
            }
        }
    };
}

/// An element type with `&`, `|`, `^` and `!`: `bool`, or an integer.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of `bool` or of integers, found a tensor of `{Self}`",
    note = "compare it first, as in `x.ne(0.0)`"
)]
pub trait Bitwise: Element {}

macro_rules! bitwise {
    ($($type:ty)*) => {$(
        #[diagnostic::do_not_recommend]
        impl Bitwise for $type {}
    )*};
}
bitwise!(bool i64 i32 u64 u32 u8);

/// `bool` alone, as a bound.
#[diagnostic::on_unimplemented(
    message = "expected a tensor of `bool`, found a tensor of `{Self}`",
    note = "compare it first, as in `x.ne(0.0)`"
)]
pub trait Logical: Bitwise {}
#[diagnostic::do_not_recommend]
impl Logical for bool {}

operator!(Number: Add add = binary(Binary::Add), f32 f64 f16 bf16 i64 i32 u64 u32 u8);
operator!(Number: Sub sub = binary(Binary::Sub), f32 f64 f16 bf16 i64 i32 u64 u32 u8);
operator!(Number: Mul mul = binary(Binary::Mul), f32 f64 f16 bf16 i64 i32 u64 u32 u8);
operator!(Number: Div div = binary(Binary::Div), f32 f64 f16 bf16 i64 i32 u64 u32 u8);
operator!(Number: Rem rem = binary(Binary::Rem), f32 f64 f16 bf16 i64 i32 u64 u32 u8);
operator!(Bitwise: BitAnd bitand = bitwise(BitOp::And), i64 i32 u64 u32 u8);
operator!(Bitwise: BitOr bitor = bitwise(BitOp::Or), i64 i32 u64 u32 u8);
operator!(Bitwise: BitXor bitxor = bitwise(BitOp::Xor), i64 i32 u64 u32 u8);
operator!(Index: Shl shl = bitwise(BitOp::ShiftLeft), i64 i32 u64 u32 u8);
operator!(Index: Shr shr = bitwise(BitOp::ShiftRight), i64 i32 u64 u32 u8);

macro_rules! prefix_operator {
    ($($bound:ident: $operator:ident $method:ident = $formula:ident for $type:ty;)*) => {$(
        impl<S: Shape, T: $bound> ops::$operator for $type {
            type Output = Tensor<S, T>;

            #[track_caller]
            fn $method(self) -> Tensor<S, T> {
                Tensor::wrap(self.node().$formula())
            }
        }
    )*};
}
prefix_operator! {
    Number: Neg neg = neg for Tensor<S, T>;
    Number: Neg neg = neg for &Tensor<S, T>;
    Bitwise: Not not = bitwise_not for Tensor<S, T>;
    Bitwise: Not not = bitwise_not for &Tensor<S, T>;
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident -> $element:ty = $primitive:ident $($swapped:ident)?;)*) => {$(
        $(#[$doc])*
        ///
        /// `other` is a tensor or a number, and the two broadcast.
        #[track_caller]
        pub fn $name<R: Operand<T>>(&self, other: R) -> Tensor<Both<S, R::Shape>, $element>
        where
            S: Broadcast<R::Shape>,
        {
            const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
            Tensor::checked(self.raw.binary(stringify!($name), Binary::$primitive, &other.raw(), !stringify!($($swapped)?).is_empty()))
        }
    )*};
}

impl<S: Shape, T: Element> Tensor<S, T> {
    binary_methods! {
        /// The larger of each pair, or NaN if either is. A tie splits the gradient evenly.
        maximum -> T = Max;
        /// The smaller of each pair, or NaN if either is. A tie splits the gradient evenly.
        minimum -> T = Min;
        /// `self == other`, element by element.
        eq -> bool = Eq;
        /// `self != other`, element by element.
        ne -> bool = Ne;
        /// `self < other`, element by element.
        lt -> bool = Lt;
        /// `self <= other`, element by element.
        le -> bool = Le;
        /// `self > other`, element by element.
        gt -> bool = Lt swapped;
        /// `self >= other`, element by element.
        ge -> bool = Le swapped;
    }

    /// Each element to the power of `exponent`, which is a tensor or a number. The two broadcast.
    #[track_caller]
    pub fn pow<R: Operand<T>>(&self, exponent: R) -> Tensor<Both<S, R::Shape>, T>
    where
        S: Broadcast<R::Shape>,
        T: Float,
    {
        const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
        Tensor::checked(match exponent.number() {
            Some(Scalar::Float(2.0)) => Ok(self.node().square()),
            _ => self.raw.binary("pow", Binary::Pow, &exponent.raw(), false),
        })
    }

    /// The remainder with the sign of `divisor`, as in Python and PyTorch. That of `%` has the sign of this tensor.
    /// Of integers over 0, both are 0.
    #[track_caller]
    pub fn remainder<R: Operand<T>>(&self, divisor: R) -> Tensor<Both<S, R::Shape>, T>
    where
        S: Broadcast<R::Shape>,
        T: Number,
    {
        const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
        Tensor::checked(self.raw.remainder(&divisor.raw()))
    }

    /// The angle of each point `(x, self)`, from -π to π. `x` is a tensor or a number, and the two broadcast.
    #[track_caller]
    pub fn atan2<R: Operand<T>>(&self, x: R) -> Tensor<Both<S, R::Shape>, T>
    where
        S: Broadcast<R::Shape>,
        T: Float,
    {
        const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
        Tensor::checked(self.raw.binary("atan2", Binary::Atan2, &x.raw(), false))
    }

    /// `log(e^self + e^other)`, without overflow. `other` is a tensor or a number, and the two broadcast.
    #[track_caller]
    pub fn logaddexp<R: Operand<T>>(&self, other: R) -> Tensor<Both<S, R::Shape>, T>
    where
        S: Broadcast<R::Shape>,
        T: Float,
    {
        const { check::require([check::broadcast(S::AXES, R::Shape::AXES)]) };
        Tensor::checked(self.raw.logaddexp(&other.raw()))
    }

    /// Each element, held between `low` and `high`. NaN stays NaN.
    #[track_caller]
    pub fn clamp(&self, low: T, high: T) -> Self
    where
        T: Number,
    {
        Self::wrap(self.node().clamp(&Operand::<T>::raw(&low).node, &Operand::<T>::raw(&high).node))
    }

    /// `value` where `mask` is true, and this tensor elsewhere. The mask broadcasts to this shape.
    #[track_caller]
    pub fn masked_fill<M: Shape + ExpandsTo<S>>(&self, mask: &Tensor<M, bool>, value: T) -> Self {
        const { check::require([check::expands(M::AXES, S::AXES)]) };
        Self::checked(self.raw.masked_fill(&mask.raw, &Operand::<T>::raw(&value)))
    }

    /// `yes` where this mask is true, and `no` elsewhere. Each is a tensor or a number, and all three
    /// broadcast. PyTorch's `where`.
    #[track_caller]
    pub fn select<U: Element, A: Operand<U>, B: Operand<U>>(
        &self,
        yes: A,
        no: B,
    ) -> Tensor<Both<Both<S, A::Shape>, B::Shape>, U>
    where
        T: Logical,
        S: Broadcast<A::Shape>,
        Both<S, A::Shape>: Broadcast<B::Shape>,
    {
        const {
            let (mask, yes, no) = (S::AXES, A::Shape::AXES, B::Shape::AXES);
            check::require([
                check::broadcast(mask, yes),
                check::broadcast(mask, no),
                check::broadcast(yes, no),
            ])
        };
        Tensor::checked(self.raw.select(&yes.raw(), &no.raw()))
    }
}
