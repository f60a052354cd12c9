//! Ops that combine or order the elements along axes.

use paste::paste;

use super::arithmetic::Logical;
use super::raw::{self, Reducer};
use super::{Tensor, shape_error};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Reduction::{Max, Min, Prod, Sum};
use crate::ir::{Element, Float, Number};
use crate::shape::{At, Dim, DimAt, One, Over, Pick, Shape, Size, With, Without, check};

/// Each reduction in its five forms.
macro_rules! reductions {
    ($($what:literal $name:ident($($argument:ident: $type:ty)?) -> $element:ty where $bound:ident = $reducer:expr, $note:literal;)*) => { paste! {$(
        #[doc = concat!($what, " along one axis, which goes. ", $note)]
        #[track_caller]
        pub fn $name<const AXIS: isize>(&self $(, $argument: $type)?) -> Tensor<Without<S, AXIS>, $element>
        where
            S: At<AXIS>,
            T: $bound,
        {
            Tensor::checked(self.raw.reduce(stringify!($name), $reducer, raw::Over::Dropping(&[AXIS])))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), "), with the axis kept as a `1` that broadcasts.")]
        #[track_caller]
        pub fn [<$name _keep>]<const AXIS: isize>(&self $(, $argument: $type)?) -> Tensor<With<S, AXIS, One>, $element>
        where
            S: At<AXIS>,
            T: $bound,
        {
            Tensor::checked(self.raw.reduce(stringify!($name), $reducer, raw::Over::Keeping(&[AXIS])))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") over several [`axes!`](crate::axes!), listed from left to right.")]
        #[track_caller]
        pub fn [<$name _over>]<L: Over<S>>(&self $(, $argument: $type)?) -> Tensor<L::Out, $element>
        where
            T: $bound,
        {
            const { check::require([check::increasing(L::AXES, S::AXES.rank())]) };
            Tensor::checked(self.raw.reduce(stringify!($name), $reducer, raw::Over::Dropping(L::AXES)))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") over several [`axes!`](crate::axes!), each kept as a `1`.")]
        #[track_caller]
        pub fn [<$name _over_keep>]<L: Pick<S>>(&self $(, $argument: $type)?) -> Tensor<L::Kept, $element>
        where
            T: $bound,
        {
            Tensor::checked(self.raw.reduce(stringify!($name), $reducer, raw::Over::Keeping(L::AXES)))
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") over all elements.")]
        #[track_caller]
        pub fn [<$name _all>](&self $(, $argument: $type)?) -> Tensor<(), $element>
        where
            T: $bound,
        {
            Tensor::checked(self.raw.reduce(stringify!($name), $reducer, raw::Over::All))
        }
    )*}};
}

/// Values, and the positions that they came from.
type Sorted<S, T> = (Tensor<S, T>, Tensor<S, u32>);

impl<S: Shape, T: Element> Tensor<S, T> {
    reductions! {
        "The sum" sum() -> T where Number = Reducer::Plain(Sum), "Half-precision floats are totalled in f32. Evaluating it is an error if it overflows `u8`, `u32` or `i32`.";
        "The product" prod() -> T where Number = Reducer::Plain(Prod), "Evaluating it is an error if it overflows `u8`, `u32` or `i32`.";
        "The mean" mean() -> T where Float = Reducer::Mean, "Over no elements it is NaN.";
        "The maximum" max() -> T where Number = Reducer::Plain(Max), "NaN wins, and ties split the gradient. It panics on an empty axis.";
        "The minimum" min() -> T where Number = Reducer::Plain(Min), "NaN wins, and ties split the gradient. It panics on an empty axis.";
        "The variance" var(correction: usize) -> T where Float = Reducer::Variance(correction), "It divides by `n - correction`; PyTorch's default is 1.";
        "The standard deviation" std(correction: usize) -> T where Float = Reducer::Deviation(correction), "See [`var`](Self::var) for `correction`.";
        "The norm `sum(|x|^p)^(1 / p)`" norm(p: f64) -> T where Float = Reducer::Norm(p), "`p` may be infinite, and with 0 it counts what is not 0.";
        "`log(sum(exp(x)))`" logsumexp() -> T where Float = Reducer::LogSumExp, "It does not overflow.";
        "The first position of the maximum" argmax() -> u32 where Number = Reducer::Position(Max), "NaN wins. Several axes count in row-major order.";
        "The first position of the minimum" argmin() -> u32 where Number = Reducer::Position(Min), "NaN wins. Several axes count in row-major order.";
        "Whether any element is true" any() -> T where Logical = Reducer::Logical(Max), "";
        "Whether every element is true" all() -> T where Logical = Reducer::Logical(Min), "";
    }

    /// `exp(x) / sum(exp(x))` along an axis, without overflow. A line of minus infinity alone gives NaN.
    #[track_caller]
    pub fn softmax<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
        T: Float,
    {
        Self::checked(self.raw.softmax(AXIS, false))
    }

    /// The logarithm of [`softmax`](Self::softmax), accurate where that would round to 0.
    #[track_caller]
    pub fn log_softmax<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
        T: Float,
    {
        Self::checked(self.raw.softmax(AXIS, true))
    }

    /// The running total along an axis. Evaluating it is an error if it overflows `u8`, `u32` or `i32`.
    #[track_caller]
    pub fn cumsum<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
        T: Number,
    {
        Self::checked(self.raw.cumsum(AXIS))
    }

    /// The running product along an axis.
    #[track_caller]
    pub fn cumprod<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
        T: Float,
    {
        Self::checked(self.raw.axis("cumprod", AXIS).map(|axis| self.node().cumprod(axis)))
    }

    /// The values in increasing order along an axis, and where each came from. It is stable, and NaN comes last.
    #[track_caller]
    pub fn sort<const AXIS: isize>(&self) -> Sorted<S, T>
    where
        S: At<AXIS>,
    {
        wrap_sorted(self.raw.sorted("sort", AXIS, false, None))
    }

    /// [`sort`](Self::sort) in decreasing order.
    #[track_caller]
    pub fn sort_descending<const AXIS: isize>(&self) -> Sorted<S, T>
    where
        S: At<AXIS>,
    {
        wrap_sorted(self.raw.sorted("sort", AXIS, true, None))
    }

    /// The `K` largest values along an axis, in decreasing order, and where each came from.
    #[track_caller]
    pub fn topk<const AXIS: isize, K: Dim>(&self) -> Sorted<With<S, AXIS, K>, T>
    where
        S: At<AXIS>,
    {
        const { check::require([check::constant("topk", K::AXIS), check::topk(K::SIZE, DimAt::<S, AXIS>::SIZE)]) };
        wrap_sorted(self.raw.sorted("topk", AXIS, true, K::SIZE))
    }

    /// [`topk`](Self::topk) with a run-time size.
    #[track_caller]
    pub fn topk_sized<const AXIS: isize, K: Dim>(&self, k: Size<K>) -> Sorted<With<S, AXIS, K>, T>
    where
        S: At<AXIS>,
    {
        wrap_sorted(self.raw.sorted("topk", AXIS, true, Some(k.get())))
    }
}

#[track_caller]
fn wrap_sorted<S: Shape, T: Element>(sorted: Result<[Node; 2]>) -> Sorted<S, T> {
    let [values, positions] = shape_error::each(sorted);
    (Tensor::checked(values), Tensor::checked(positions))
}
