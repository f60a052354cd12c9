//! Running a function of one example on a batch.

use super::tensors::{Nodes, Prefixed, Tensors, nodes, prefixed};
use super::{Tensor, raw};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Element;
use crate::shape::{At, Dim, MappedAxis, check};
use crate::{batching, shape};

/// Tensors with one first axis, which numbers examples: a tensor, or references, tuples, arrays and vectors of them.
#[diagnostic::on_unimplemented(message = "`vmap` needs tensors with a first axis, found `{Self}`")]
pub trait Examples: Tensors {
    /// That axis.
    type Batch: Dim;
    /// The same tensors without it.
    type Example;
    /// With the next of `nodes` in the place of each tensor.
    #[doc(hidden)]
    fn example(&self, nodes: &mut Nodes) -> Self::Example;
}

#[diagnostic::do_not_recommend]
impl<S: At<0>, T: Element> Examples for Tensor<S, T> {
    type Batch = S::Dim;
    type Example = Tensor<S::Without, T>;

    fn example(&self, nodes: &mut Nodes) -> Self::Example {
        nodes.next()
    }
}

impl<X: Examples> Examples for &X {
    type Batch = X::Batch;
    type Example = X::Example;

    fn example(&self, nodes: &mut Nodes) -> X::Example {
        X::example(self, nodes)
    }
}

impl<X: Examples, const N: usize> Examples for [X; N] {
    type Batch = X::Batch;
    type Example = [X::Example; N];

    fn example(&self, nodes: &mut Nodes) -> Self::Example {
        self.each_ref().map(|item| item.example(nodes))
    }
}

impl<X: Examples> Examples for Vec<X> {
    type Batch = X::Batch;
    type Example = Vec<X::Example>;

    fn example(&self, nodes: &mut Nodes) -> Self::Example {
        self.iter().map(|item| item.example(nodes)).collect()
    }
}

macro_rules! tuple_of_examples {
    (0 A $($position:tt $type:ident)*) => {
        impl<A: Examples, $($type: Examples<Batch: MappedAxis<A::Batch>>),*> Examples for (A, $($type,)*) {
            type Batch = A::Batch;
            type Example = (A::Example, $($type::Example,)*);

            fn example(&self, nodes: &mut Nodes) -> Self::Example {
                const { check::require([$(check::same(A::Batch::SIZE, $type::Batch::SIZE)),*]) };
                (self.0.example(nodes), $(self.$position.example(nodes),)*)
            }
        }
    };
}
super::tensors::for_each_tuple!(tuple_of_examples);

/// `function` of each example of `inputs`, whose first axis it does not see. Its results get that axis in front.
///
/// It is no loop: the function runs once, and its graph is rewritten for the batch. So it cannot read an example's
/// values. Whatever it captures is shared by all examples, and whatever it draws at random differs between them. Calls
/// nest, and may stand inside or around [`grad`](crate::grad) and [`jvp`](crate::jvp).
///
/// ```
/// # use shapewise::{prelude::*, vmap};
/// let points: Tensor<shape![3, 2]> = Tensor::new([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]]);
/// let distances: Tensor<shape![3, 3]> = vmap(&points, |a| vmap(&points, |b| (a - b).norm_all(2.0)));
/// assert_eq!(distances.to_vec()?, [0.0, 5.0, 10.0, 5.0, 0.0, 5.0, 10.0, 5.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// If there is no tensor, or their first axes differ in size.
#[track_caller]
pub fn vmap<X: Examples, Y: Tensors>(
    inputs: X,
    function: impl FnOnce(&X::Example) -> Y,
) -> Prefixed<shape![X::Batch], Y> {
    let (outputs, batches) = map_examples("vmap", &inputs, |example| {
        let outputs = function(example);
        let listed = nodes(&outputs);
        (outputs, listed)
    });
    prefixed::<shape![X::Batch], _>(&outputs, batches)
}

/// What `function` gives for one example, and the nodes that it lists for all of them.
#[track_caller]
pub(crate) fn map_examples<X: Examples, R>(
    op: &'static str,
    inputs: &X,
    function: impl FnOnce(&X::Example) -> (R, Vec<Node>),
) -> (R, Vec<Node>) {
    let batches = nodes(inputs);
    // No stand-in could follow a shape error here, since the function would have nothing to run on.
    let size = match batch_size(op, &batches) {
        Ok(size) => size,
        Err(error) => panic!("{error}"),
    };
    let mut result = None;
    let outputs = batching::map(size, &batches, |examples| {
        let (given, listed) = function(&inputs.example(&mut Nodes::new(examples.to_vec())));
        result = Some(given);
        listed
    });
    (result.expect("the function has run"), outputs)
}

pub(super) fn batch_size(op: &'static str, batches: &[Node]) -> Result<usize> {
    let size = |batch: &Node| batch.shape().first().copied();
    match batches.first().and_then(size) {
        Some(first) if batches.iter().all(|batch| size(batch) == Some(first)) => Ok(first),
        _ => {
            let shapes: Vec<&[usize]> = batches.iter().map(Node::shape).collect();
            raw::fail(op, format_args!("it needs tensors with one first axis, but the shapes are {shapes:?}"))
        }
    }
}
