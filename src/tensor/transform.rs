//! Functions of whole graphs: evaluating several tensors together, derivatives and recomputation.

use std::panic::Location;

use super::Tensor;
use super::tensors::{Prefixed, Tensors, filled, map_nodes, nodes, prefixed};
use super::{raw, shape_error};
use crate::error::Result;
use crate::graph::{self, Follows, Node, Scope};
use crate::ir::{DType, Float, Op, Site};
use crate::shape::Shape;
use crate::{autodiff, batching};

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
/// leads to the inputs, evaluating the result is an error. For a model, see [`value_and_grad`](crate::value_and_grad).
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

/// [`grad`], with the line that an error is to name.
pub(super) fn grad_at<X: Tensors, T: Float>(
    site: Site,
    inputs: X,
    function: impl FnOnce(&X::Owned) -> Tensor<(), T>,
) -> X::Owned {
    let (recording, output) = Recording::of(&inputs, site, function);
    let seed = Node::constant(1.0, &[], T::DTYPE);
    filled(&inputs, recording.pull_back(&[output.raw.node], &[seed]))
}

/// A function's graph while it can still be differentiated.
struct Recording {
    scope: Scope,
    inputs: Vec<Node>,
    variables: Vec<Node>,
    /// The line that an error is to name.
    site: Site,
}

impl Recording {
    fn of<X: Tensors, Y>(inputs: &X, site: Site, function: impl FnOnce(&X::Owned) -> Y) -> (Self, Y) {
        // One for each position, since a tensor may be given twice.
        let variables = map_nodes(inputs, |node| node.then(Op::Alias));
        let scope = Scope::open(Follows::Gradients);
        let outputs = function(&map_nodes(&variables, |variable| variable.alias_in(scope.as_set())));
        (Self { scope, inputs: nodes(inputs), variables: nodes(&variables), site }, outputs)
    }

    /// The gradients of the variables, given those of `outputs`.
    fn pull_back(&self, outputs: &[Node], seeds: &[Node]) -> Vec<Node> {
        let seeds: Vec<(&Node, Node)> = outputs.iter().zip(seeds.iter().cloned()).collect();
        let mut gradients = autodiff::weighted_gradients(&self.scope, &self.variables, &seeds);
        autodiff::fail_if_built_earlier(&self.scope, outputs, &self.inputs, &mut gradients, self.site);
        let or_zeros =
            |(gradient, variable): (Option<Node>, &Node)| gradient.unwrap_or_else(|| variable.zeros_like());
        gradients.into_iter().zip(&self.variables).map(or_zeros).collect()
    }

    /// With the axes of `output` in front.
    fn jacobians(&self, output: &Node) -> Vec<Node> {
        let len = output.len();
        let dtype = if u32::try_from(len).is_ok() { DType::U32 } else { DType::U64 };
        let identity = Node::iota(&[len, 1], dtype).eq(Node::iota(&[len], dtype)).cast(output.dtype());
        let seeds = [identity.regroup(1..2, output.shape())];
        let rows = batching::map(len, &seeds, |seed| self.pull_back(std::slice::from_ref(output), seed));
        rows.iter().map(|rows| rows.regroup(0..1, output.shape())).collect()
    }
}

/// The result of `function` at `inputs`, and its derivative in the direction `tangents`: the Jacobian times those.
///
/// The backward pass is linear, and this is its transpose. So every op that has a gradient has this derivative, and
/// what the backward pass itself would compute is never run. A [`CustomOp`](crate::CustomOp)'s rule must be
/// differentiable in the gradient that it is given.
///
/// ```
/// # use shapewise::{jvp, prelude::*};
/// let (x, direction) = (Tensor::new([1.0f32, 2.0]), Tensor::new([1.0, 10.0]));
/// let (y, slope) = jvp(&x, &direction, |x| x * x);
/// assert_eq!((y.to_vec()?, slope.to_vec()?), (vec![1.0, 4.0], vec![2.0, 40.0]));
/// # Ok::<(), Error>(())
/// ```
///
/// # Panics
/// If the tangents do not have the sizes of the inputs.
#[track_caller]
pub fn jvp<X: Tensors, Y: Tensors>(
    inputs: X,
    tangents: impl Tensors<Owned = X::Owned>,
    function: impl FnOnce(&X::Owned) -> Y,
) -> (Y::Owned, Y::Owned) {
    let tangents = like(&nodes(&inputs), nodes(&tangents));
    let site = Location::caller();
    let (forward, outputs) = Recording::of(&inputs, site, function);
    let any_seeds = map_nodes(&outputs, Node::zeros_like);
    let (backward, gradients) =
        Recording::of(&any_seeds, site, |seeds| forward.pull_back(&nodes(&outputs), &nodes(seeds)));
    let mut slopes = backward.pull_back(&gradients, &tangents);
    // A gradient that fails does not depend on the seeds, so its error would be lost.
    if let Some(failure) = gradients.iter().find(|gradient| gradient.is_failing()) {
        slopes.iter_mut().for_each(|slope| *slope = slope.add(failure.total().cast(slope.dtype())));
    }
    (map_nodes(&outputs, Node::clone), filled(&outputs, slopes))
}

/// `tangents`, which must have the shapes of `inputs`.
#[track_caller]
fn like(inputs: &[Node], tangents: Vec<Node>) -> Vec<Node> {
    let [needed, given] = [inputs, &tangents].map(|nodes| nodes.iter().map(Node::shape).collect::<Vec<_>>());
    if needed == given {
        return tangents;
    }
    shape_error::report::<()>(raw::fail(
        "jvp",
        format_args!("the inputs have the shapes {needed:?}, the tangents {given:?}"),
    ));
    inputs.iter().map(Node::zeros_like).collect()
}

/// The Hessian of `function` at `inputs`, times `vectors`. The Hessian itself is never built.
///
/// # Panics
/// If the vectors do not have the sizes of the inputs.
#[track_caller]
pub fn hvp<X: Tensors, T: Float>(
    inputs: X,
    vectors: impl Tensors<Owned = X::Owned>,
    function: impl FnOnce(&X::Owned) -> Tensor<(), T>,
) -> X::Owned {
    let site = Location::caller();
    jvp(inputs, vectors, |inputs| grad_at(site, inputs, function)).1
}

/// The derivative of each element of `function`'s result by each of `inputs`: the result's axes, then the input's.
///
/// It is one backward pass, [mapped](crate::vmap) over the elements of the result. Where those far outnumber the
/// inputs', mapping [`jvp`] is cheaper. A Hessian is the Jacobian of a [`grad`].
///
/// ```
/// # use shapewise::{jacobian, prelude::*};
/// let x = Tensor::new([1.0f32, 2.0]);
/// let hessian: Tensor<shape![2, 2]> = jacobian(&x, |x| grad(x, |x| x.prod_all()));
/// assert_eq!(hessian.to_vec()?, [0.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[track_caller]
pub fn jacobian<X: Tensors, R: Shape, T: Float>(
    inputs: X,
    function: impl FnOnce(&X::Owned) -> Tensor<R, T>,
) -> Prefixed<R, X> {
    let (recording, output) = Recording::of(&inputs, Location::caller(), function);
    prefixed::<R, _>(&inputs, recording.jacobians(output.node()))
}

/// The result of `function`, whose intermediate values the backward pass computes again instead of keeping.
///
/// The function runs once, so dropout masks stay the same. PyTorch's `checkpoint`.
pub fn recompute<Y: Tensors>(function: impl FnOnce() -> Y) -> Y::Owned {
    let start = Node::fresh_id();
    map_nodes(&function(), |output| autodiff::recomputed(output, start))
}
