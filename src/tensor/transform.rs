//! Functions of whole graphs: evaluating several tensors together, gradients and recomputation.

use std::panic::Location;

use super::Tensor;
use super::raw::Raw;
use crate::autodiff;
use crate::error::Result;
use crate::graph::{self, Follows, Node, Scope};
use crate::ir::{Element, Float, Op};
use crate::shape::Shape;

/// A tensor, or references, tuples, arrays and vectors of them, nested in any way.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a tensor nor a tuple, array or vector of tensors"
)]
pub trait Tensors {
    /// The same without the references.
    type Owned: Tensors<Owned = Self::Owned>;
    #[doc(hidden)]
    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned;
}

/// The same arrangement, with each node replaced by one of the same shape and type.
pub(crate) fn map_nodes<X: Tensors>(tensors: &X, mut change: impl FnMut(&Node) -> Node) -> X::Owned {
    tensors.map_raw(&mut |raw| raw.with_node(change(&raw.node)))
}

pub(crate) fn nodes(tensors: &impl Tensors) -> Vec<Node> {
    let mut nodes = Vec::new();
    map_nodes(tensors, |node| {
        nodes.push(node.clone());
        node.clone()
    });
    nodes
}

impl<S: Shape, T: Element> Tensors for Tensor<S, T> {
    type Owned = Self;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self {
        Self::wrap(change(&self.raw).node)
    }
}

impl<X: Tensors + ?Sized> Tensors for &X {
    type Owned = X::Owned;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> X::Owned {
        X::map_raw(self, change)
    }
}

impl<X: Tensors, const N: usize> Tensors for [X; N] {
    type Owned = [X::Owned; N];

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self.each_ref().map(|item| item.map_raw(change))
    }
}

impl<X: Tensors> Tensors for [X] {
    type Owned = Vec<X::Owned>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self.iter().map(|item| item.map_raw(change)).collect()
    }
}

impl<X: Tensors> Tensors for Vec<X> {
    type Owned = Vec<X::Owned>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self[..].map_raw(change)
    }
}

/// Calls `$implement!` for tuples of up to twelve, with `position Type` for each item.
macro_rules! for_each_tuple {
    ($implement:ident) => {
        $crate::tensor::transform::for_each_tuple!($implement [] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L);
    };
    ($implement:ident [$($done:tt)*]) => {};
    ($implement:ident [$($done:tt)*] $position:tt $type:ident $($rest:tt)*) => {
        $implement!($($done)* $position $type);
        $crate::tensor::transform::for_each_tuple!($implement [$($done)* $position $type] $($rest)*);
    };
}
pub(crate) use for_each_tuple;

macro_rules! tuple_of_tensors {
    ($($position:tt $type:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($type: Tensors),*> Tensors for ($($type,)*) {
            type Owned = ($($type::Owned,)*);

            fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
                ($(self.$position.map_raw(change),)*)
            }
        }
    };
}
for_each_tuple!(tuple_of_tensors);

/// Computes several tensors in one plan, so that they share work: `eval((&loss, &accuracy))`.
///
/// # Errors
/// As for [`Tensor::eval`].
pub fn eval(tensors: impl Tensors) -> Result<()> {
    graph::evaluate(&nodes(&tensors).iter().collect::<Vec<_>>())
}

/// The gradient of `function` at `inputs`, which are one tensor or several.
///
/// The result is a graph like any other, so calls nest. It is zero for an input that the function does not
/// depend on, or that holds no floats. Tensors that were built earlier are constants, and if those are all that
/// leads to the inputs, it warns. For a model, see [`value_and_grad`](crate::value_and_grad).
///
/// ```
/// # use shapewise::prelude::*;
/// let x = Tensor::new([1.0f32, 2.0]);
/// let slope = |x: &Tensor<shape![2]>| grad(x, |x| (x * x * x).sum_all());
/// assert_eq!(slope(&x).to_vec()?, [3.0, 12.0]);
/// assert_eq!(grad(&x, |x| slope(x).sum_all()).to_vec()?, [6.0, 12.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn grad<X: Tensors, T: Float>(inputs: X, function: impl FnOnce(&X::Owned) -> Tensor<(), T>) -> X::Owned {
    grad_at(Location::caller(), inputs, function)
}

/// [`grad`], with the line that a warning is to name.
pub(super) fn grad_at<X: Tensors, T: Float>(
    site: &'static Location<'static>,
    inputs: X,
    function: impl FnOnce(&X::Owned) -> Tensor<(), T>,
) -> X::Owned {
    // One for each position, since a tensor may be given twice.
    let variables = map_nodes(&inputs, |node| node.then(Op::Alias));
    let scope = Scope::open(Follows::Gradients);
    let output = function(&map_nodes(&variables, |variable| variable.alias_in(scope.as_set())));
    let gradients = autodiff::gradients(&scope, &nodes(&variables), output.node());
    autodiff::warn_if_built_earlier(output.node(), &nodes(&inputs), &gradients, site);
    let mut gradients = gradients.into_iter();
    map_nodes(&variables, |variable| gradients.next().flatten().unwrap_or_else(|| variable.zeros_like()))
}

/// The result of `function`, whose intermediate values the backward pass computes again instead of keeping.
///
/// The function runs once, so dropout masks stay the same. PyTorch's `checkpoint`.
pub fn recompute<Y: Tensors>(function: impl FnOnce() -> Y) -> Y::Owned {
    let start = Node::fresh_id();
    map_nodes(&function(), |output| autodiff::recomputed(output, start))
}
