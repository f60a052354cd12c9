//! Tests gradients against finite differences.

use std::panic::Location;

use super::tensors::{map_nodes, nodes};
use super::transform::grad_at;
use super::{Rng, Tensor, Tensors};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Float};
use crate::memory::try_collect;
use crate::shape::Shape;

/// Checks the gradient of `function` at `inputs` against central differences, for each element that is a float.
///
/// The result's elements are summed with fixed random weights. The step is 2e-3 in f32 and 1e-6 in f64, and more
/// for large inputs; the tolerance is 0.2% and 0.001%, and what rounding explains. So keep the inputs small, and a
/// step away from any kink. `function` must not be random.
///
/// ```
/// # use shapewise::prelude::*;
/// let x = Tensor::new([0.5f32, 2.0]);
/// let square = CustomOp::composite("square", Tensor::square);
/// gradcheck(&x, |x| square.clone().gradient(|x, _, dy| dy * x * 2.0).call(x))?;
/// assert!(gradcheck(&x, |x| square.clone().gradient(|x, _, dy| dy * x).call(x)).is_err());
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// [`Error::WrongGradient`] for the first element that differs; if the result or an input is a 16-bit float, which
/// is too coarse; or if evaluation fails.
#[track_caller]
pub fn gradcheck<X: Tensors, S: Shape, T: Float>(
    inputs: X,
    function: impl Fn(&X::Owned) -> Tensor<S, T>,
) -> Result<()> {
    let arranged = |nodes: &[Node]| {
        let mut nodes = nodes.iter().cloned();
        map_nodes(&inputs, |_| nodes.next().expect("there is a node for each tensor"))
    };
    let site = Location::caller();
    let weighted = |weights: &Node| {
        nodes(&grad_at(site, arranged(&nodes(&inputs)), |inputs| {
            Tensor::<(), T>::wrap(function(inputs).node().mul(weights).total())
        }))
    };
    compare(&nodes(&inputs), &|nodes| function(&arranged(nodes)).raw.node, &weighted)
}

fn values(node: &Node) -> Result<Vec<f64>> {
    node.cast(DType::F64).array()?.to_vec()
}

/// Rounded to the type of `like`, and on its device.
fn node_like(like: &Node, values: Vec<f64>) -> Result<Node> {
    let array = Node::from_array(Array::from_vec(values, like.shape()), None).cast(like.dtype()).array()?;
    Ok(Node::from_array(array, like.device()))
}

fn compare(
    inputs: &[Node],
    function: &dyn Fn(&[Node]) -> Node,
    gradients: &dyn Fn(&Node) -> Vec<Node>,
) -> Result<()> {
    let result = function(inputs);
    let mut rng = Rng::new(0);
    let narrowest = inputs
        .iter()
        .chain([&result])
        .map(Node::dtype)
        .filter(|dtype| dtype.is_float())
        .map(DType::size)
        .min();
    let (step, tolerance, rounding) = match narrowest {
        Some(4) => (2e-3, 2e-3, f32::EPSILON.into()),
        Some(8) => (1e-6, 1e-5, f64::EPSILON),
        _ => {
            return Err(Error::shape(
                "gradcheck",
                "16-bit floats are too coarse for finite differences; use f32",
            ));
        }
    };
    let weights = node_like(&result, try_collect((0..result.len()).map(|_| 0.5 + rng.uniform()))?)?;
    let gradients = gradients(&weights);
    let weights = values(&weights)?;
    for (input, node) in inputs.iter().enumerate().filter(|(_, node)| node.dtype().is_float()) {
        let start = values(node)?;
        let gradients = values(&gradients[input])?;
        let largest = gradients
            .iter()
            .filter(|gradient| gradient.is_finite())
            .fold(0.0, |largest: f64, gradient| largest.max(gradient.abs()));
        for (element, gradient) in gradients.into_iter().enumerate() {
            let moved = |direction: f64| -> Result<(f64, Vec<f64>)> {
                let mut inputs = inputs.to_vec();
                let mut elements = try_collect(start.iter().copied())?;
                elements[element] += direction * step * elements[element].abs().sqrt().max(1.0);
                inputs[input] = node_like(node, elements)?;
                Ok((values(&inputs[input])?[element], values(&function(&inputs))?))
            };
            let (low, before) = moved(-1.0)?;
            let (high, after) = moved(1.0)?;
            let mut estimate = 0.0;
            let mut noise = 0.0;
            for ((before, after), weight) in before.iter().zip(&after).zip(&weights) {
                if before != after {
                    estimate += weight * (after - before) / (high - low);
                }
                // An element that stood still may have lost its change to rounding, but not thousands of them.
                let share = if before == after { (weights.len() as f64).recip() } else { 1.0 };
                noise +=
                    share * weight * 2.0 * rounding * if before.is_finite() { before.abs() } else { 0.0 }
                        / (high - low);
            }
            let is_near =
                (gradient - estimate).abs() <= tolerance * (estimate.abs() + largest / 10.0) + noise;
            if !is_near || !estimate.is_finite() {
                return Err(Error::wrong_gradient(input, element, gradient, estimate));
            }
        }
    }
    Ok(())
}
