//! Ways to make a tensor.

use paste::paste;

use super::raw::{self, Raw};
use super::{Rng, Tensor};
use crate::backend::{Array, Device};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Element, Float, Index, NestedArrays, Number, Scalar, count};
use crate::memory::try_collect;
use crate::shape::describe::Axes;
use crate::shape::{At, Const, Literal, Shape, SizeList, Sizes, check};

/// An element, or arrays of them nested to any depth.
pub trait Nested {
    /// What the innermost arrays hold.
    type Element: Element;
    /// `P`, followed by the lengths of the arrays.
    type After<P: Shape>: Shape;
    #[doc(hidden)]
    fn append_to(self, values: &mut Vec<Self::Element>);
}

impl<A: NestedArrays<Lengths: Lengths>> Nested for A {
    type Element = A::Element;
    type After<P: Shape> = <A::Lengths as Lengths>::After<P>;

    fn append_to(self, values: &mut Vec<A::Element>) {
        NestedArrays::append_to(self, values);
    }
}

/// Nested arrays of `()`.
pub trait Lengths {
    type After<P: Shape>: Shape;
}

impl Lengths for () {
    type After<P: Shape> = P;
}

impl<A: Lengths, const N: usize> Lengths for [A; N]
where
    Const<N>: Literal,
{
    type After<P: Shape> = A::After<(P, <Const<N> as Literal>::Dim)>;
}

/// Each constructor for a constant shape, and for run-time sizes.
macro_rules! constructors {
    ($sizes:ident: $($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) where [$($bounds:tt)*] = $node:expr;)*) => { paste! {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name($($argument: $type),*) -> Self
        where
            $($bounds)*
        {
            const { check::require([check::all_constant(stringify!($name), S::AXES)]) };
            Self::[<$name _sized>](Sizes::constant() $(, $argument)*)
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") for a shape with run-time dims.")]
        #[track_caller]
        pub fn [<$name _sized>]($sizes: Sizes<S> $(, $argument: $type)*) -> Self
        where
            $($bounds)*
        {
            Self::checked(Raw::fitted(stringify!($name), $node, S::AXES))
        }
    )*}};
}

impl<S: Shape, T: Element> Tensor<S, T> {
    /// From nested arrays of up to 64 each, whose lengths are the shape.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let x: Tensor<shape![2, 3]> = Tensor::new([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]);
    /// ```
    pub fn new<A: Nested<Element = T, After<()> = S>>(arrays: A) -> Self {
        let mut values = Vec::new();
        arrays.append_to(&mut values);
        Self::wrap(on_cpu(Array::from_vec(values, &Sizes::<S>::constant())))
    }

    /// From elements in row-major order, with the size of every axis. It copies nothing.
    ///
    /// # Errors
    /// If the sizes do not fit the shape, or the number of values.
    pub fn from_vec(values: Vec<T>, sizes: impl SizeList<S>) -> Result<Self> {
        holds(S::AXES, sizes.as_ref(), values.len())?;
        Ok(Self::wrap(on_cpu(Array::from_vec(values, sizes.as_ref()))))
    }

    /// [`from_vec`](Self::from_vec) for a tensor that belongs to no device, and so goes with whatever it meets. It suits a small
    /// table in a model's `forward`, since a GPU gets a copy for each use.
    ///
    /// # Errors
    /// As for `from_vec`.
    pub fn on_any_device(values: Vec<T>, sizes: impl SizeList<S>) -> Result<Self> {
        holds(S::AXES, sizes.as_ref(), values.len())?;
        Ok(on_no_device(values, sizes.as_ref()))
    }

    /// [`from_vec`](Self::from_vec) on a copy of `values`.
    ///
    /// # Errors
    /// As for `from_vec`, or if memory runs out.
    pub fn from_slice(values: &[T], sizes: impl SizeList<S>) -> Result<Self> {
        Self::from_vec(try_collect(values.iter().copied())?, sizes)
    }

    constructors! { sizes:
        /// All zeros, or all false.
        zeros() where [] = Node::constant(0.0, &sizes, T::DTYPE);
        /// All ones, or all true.
        ones() where [] = Node::constant(1.0, &sizes, T::DTYPE);
        /// `value` everywhere.
        full(value: T) where [] = Node::scalar(value.to_scalar(), &sizes, T::DTYPE);
        /// 0, 1, 2 and so on, in row-major order. It panics if the last does not fit an integer type.
        arange() where [T: Number] = range(&sizes, T::DTYPE);
        /// Evenly spaced numbers from `first` to `last`, both included, in row-major order.
        linspace(first: f64, last: f64) where [T: Float] = evenly_spaced(&sizes, first, last).cast(T::DTYPE);
        /// Ones on the diagonal of the last two axes, and zeros elsewhere.
        eye() where [S: At<-2>] = identity(&sizes).cast(T::DTYPE);
        /// Random numbers in `[0, 1)`. PyTorch's `rand`.
        uniform(rng: &mut Rng) where [T: Float] = rng.key().uniform(&sizes, T::DTYPE).kept_once_computed();
        /// Random numbers with mean 0 and variance 1. PyTorch's `randn`.
        normal(rng: &mut Rng) where [T: Float] = rng.key().normal(&rng.key(), &sizes, T::DTYPE).kept_once_computed();
        /// Random whole numbers in `low..high`. It panics if there are none.
        randint(low: T, high: T, rng: &mut Rng) where [T: Index] =
            random_integers(&sizes, low.to_scalar(), high.to_scalar(), rng).cast(T::DTYPE).kept_once_computed();
    }
}

pub(crate) fn on_cpu(array: Array) -> Node {
    Node::from_array(array, Some(Device::cpu()))
}

/// A tensor that goes to the device of whatever it meets.
pub(crate) fn on_no_device<S: Shape, T: Element>(values: Vec<T>, sizes: &[usize]) -> Tensor<S, T> {
    Tensor::wrap(Node::from_array(Array::from_vec(values, sizes), None))
}

fn holds(axes: &Axes, sizes: &[usize], values: usize) -> Result<()> {
    axes.admit(sizes).map_err(|problem| Error::shape("from_vec", problem))?;
    match count(sizes) {
        usize::MAX => Err(Error::too_large(sizes.to_vec())),
        needed if needed != values => Err(Error::shape(
            "from_vec",
            format!("the shape {sizes:?} takes {needed} values, but there are {values}"),
        )),
        _ => Ok(()),
    }
}

fn positions(sizes: &[usize]) -> Node {
    Node::iota(sizes, if i32::try_from(count(sizes)).is_ok() { DType::I32 } else { DType::I64 })
}

#[track_caller]
fn range(sizes: &[usize], dtype: DType) -> Node {
    let last = count(sizes).saturating_sub(1);
    if !dtype.holds(last) {
        super::shape_error::report::<()>(raw::fail("arange", format_args!("{last} does not fit {dtype}")));
    }
    positions(sizes).cast(dtype)
}

/// As u64, in which a negative number wraps around.
#[track_caller]
fn random_integers(sizes: &[usize], low: Scalar, high: Scalar, rng: &mut Rng) -> Node {
    let range = low.to_int()..high.to_int();
    if range.is_empty() {
        super::shape_error::report::<()>(raw::fail(
            "randint",
            format_args!("there is no number in {range:?}"),
        ));
    }
    rng.key().below(&rng.key(), sizes, (range.end - range.start) as u64).add(Node::scalar(
        low,
        &[],
        DType::U64,
    ))
}

/// A weighted mean of the ends, so that both come out exactly.
fn evenly_spaced(sizes: &[usize], first: f64, last: f64) -> Node {
    let share = positions(sizes).cast(DType::F64).div(count(sizes).saturating_sub(1).max(1) as f64);
    share.rsub(1.0).mul(share.number(first)).add(share.mul(share.number(last)))
}

#[track_caller]
fn identity(sizes: &[usize]) -> Node {
    let matrix = match sizes.last_chunk() {
        Some(&matrix) => Ok(matrix),
        None => raw::fail("eye", format_args!("needs two axes, but the sizes are {sizes:?}")),
    };
    let Some([rows, cols]) = super::shape_error::report(matrix) else {
        return Node::constant(0.0, sizes, DType::Bool);
    };
    Node::iota(&[rows, 1], DType::I64).eq(Node::iota(&[cols], DType::I64)).expand(sizes)
}
