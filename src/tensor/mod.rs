//! `Tensor`, whose methods state shapes and forward to the untyped functions of `raw`.

mod arithmetic;
mod attention;
pub(crate) mod augment;
mod complex;
mod convert;
mod create;
mod custom;
mod dynamic;
mod elementwise;
mod fourier;
mod gradcheck;
mod indexing;
#[cfg(feature = "linalg")]
mod linalg;
mod linear;
mod merge;
mod movement;
mod norm;
mod padding;
pub(crate) mod pattern;
mod positions;
mod print;
pub(crate) mod raw;
mod reduce;
pub(crate) mod resize;
mod rng;
mod scan;
pub(crate) mod shape_error;
mod spelling;
pub(crate) mod tensors;
mod transform;
pub(crate) mod vmap;
mod window;

use std::marker::PhantomData;
use std::panic::Location;

pub use arithmetic::{Bitwise, Logical, Operand};
pub use attention::AttentionOptions;
pub use complex::Complex;
pub use create::Nested;
pub(crate) use create::{on_cpu, on_no_device};
pub use custom::CustomOp;
pub use gradcheck::gradcheck;
pub use merge::MergeAxes;
pub use pattern::einsum;
use raw::Raw;
pub use resize::Resampling;
pub use rng::Rng;
pub use scan::{Steps, scan};
pub use spelling::TensorOf;
pub use tensors::{Prefixed, Tensors};
pub use transform::{eval, grad, hvp, jacobian, jvp, recompute};
pub use vmap::{Examples, vmap};
pub use window::DynWindow;

use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{self, Node};
use crate::ir::{DType, Element, Op};
use crate::shape::{Any, At, Dim, DimAt, Shape, Single, Size, Sizes, check};

/// An immutable array of shape `S` and element type `T`. Cloning it copies nothing.
///
/// Ops only build a graph. It is evaluated, as one fused plan, when something reads a value.
///
/// A mistake in shapes is a compile error wherever the types tell. Where it shows only in run-time sizes,
/// the op panics at the caller's line, with both shapes.
///
/// ```
/// # use shapewise::prelude::*;
/// let x = Tensor::new([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]);
/// let centered: Tensor<shape![2, 3]> = &x - x.mean_keep::<-1>();
/// assert_eq!(centered.to_vec()?, [-1.0, 0.0, 1.0, -1.0, 0.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Tensor<S, T = f32> {
    pub(crate) raw: Raw,
    marker: PhantomData<fn() -> (S, T)>,
}

/// A tensor whose shape is known only at run time. It has the same methods, under NumPy's rules.
///
/// [`into_dyn`](Tensor::into_dyn) leads in, and [`typed`](Tensor::typed) leads out.
pub type DynTensor<T = f32> = Tensor<Any, T>;

impl<S, T> Clone for Tensor<S, T> {
    fn clone(&self) -> Self {
        Self { raw: self.raw.clone(), marker: PhantomData }
    }
}

impl<S: Shape, T: Element> Tensor<S, T> {
    #[track_caller]
    pub(crate) fn wrap(node: Node) -> Self {
        node.note_site(Some(Location::caller()));
        debug_assert_eq!(node.dtype(), T::DTYPE);
        Self { raw: Raw::new(node, S::AXES), marker: PhantomData }
    }

    pub(crate) fn node(&self) -> &Node {
        &self.raw.node
    }

    /// The size of one axis.
    #[track_caller]
    pub fn size<const AXIS: isize>(&self) -> Size<DimAt<S, AXIS>>
    where
        S: At<AXIS>,
    {
        Dim::size(shape_error::report(self.raw.size("size", AXIS)).unwrap_or(1))
    }

    /// The sizes of all axes, as the constructors that end in `_sized` take them. PyTorch's `shape`.
    #[track_caller]
    pub fn sizes(&self) -> Sizes<S> {
        Sizes::trusted(self.node().shape())
    }

    /// The number of elements. PyTorch's `numel`.
    pub fn len(&self) -> usize {
        self.node().len()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The element type, as a value.
    pub fn dtype(&self) -> DType {
        T::DTYPE
    }

    /// Where it is computed.
    pub fn device(&self) -> Device {
        self.node().device().unwrap_or_default()
    }

    /// The same values on `device`. This evaluates the tensor.
    ///
    /// # Errors
    /// As for [`eval`](Self::eval), or if a gradient would have to cross between the devices.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        raw::to_device(self.node(), device).map(Self::wrap)
    }

    /// Computes the tensor now, and keeps its values. [`eval`](crate::eval) does so for several in one plan.
    ///
    /// # Errors
    /// If an index is out of range, memory runs out, or the device is unusable.
    pub fn eval(&self) -> Result<()> {
        graph::evaluate(&[self.node()])
    }

    /// The elements in row-major order.
    ///
    /// # Errors
    /// As for [`eval`](Self::eval).
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.node().array()?.to_vec()
    }

    /// The one element.
    ///
    /// # Errors
    /// As for [`eval`](Self::eval), or if a [`DynTensor`] has some other number of elements.
    pub fn item(&self) -> Result<T>
    where
        S: Single,
    {
        const { check::require([check::same(Some(1), S::AXES.count_from(0))]) };
        if self.len() != 1 {
            return Err(Error::shape("item", format!("needs one element, but the shape is {}", self.raw)));
        }
        Ok(self.node().array()?.get(0))
    }

    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Self {
        Self::wrap(self.node().then(Op::Detach))
    }

    /// Forgets the shape. It is free.
    pub fn into_dyn(self) -> DynTensor<T> {
        Tensor::wrap(self.raw.node)
    }

    /// The same tensor with the shape `R`, checked now: the way back from a [`DynTensor`].
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let x = DynTensor::<f32>::zeros_sized(Sizes::any([2, 3]));
    /// assert!(x.typed::<shape![2, 3]>().is_ok());
    /// let error = x.typed::<shape![2, 4]>().unwrap_err();
    /// assert_eq!(error.to_string(), "typed: axis 1 must be 4 in [2, 4], but is 3 in [2, 3]");
    /// ```
    ///
    /// # Errors
    /// If its sizes do not fit `R`. The message names the axis and both sizes.
    pub fn typed<R: Shape>(&self) -> Result<Tensor<R, T>> {
        R::AXES.admit(self.node().shape()).map_err(|problem| Error::shape("typed", problem))?;
        Ok(Tensor::wrap(self.node().clone()))
    }

    /// The ops that have yet to run for this tensor, one to a line.
    pub fn graph_text(&self) -> String {
        graph::as_text(self.node())
    }

    /// The ops that have yet to run for this tensor, for Graphviz.
    pub fn graph_dot(&self) -> String {
        graph::as_dot(self.node())
    }
}
