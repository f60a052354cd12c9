//! Ops that users define.

use std::fmt;
use std::sync::Arc;

use super::tensors::{filled, map_nodes, nodes};
use super::{Tensor, Tensors, on_cpu, shape_error};
use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{Element, Op, count};
use crate::shape::{Shape, Sizes};

type Function<X, Y> = Arc<dyn Fn(&X) -> Y + Send + Sync>;
type Gradient<X, Y> = Arc<dyn Fn(&X, &Y, &Y) -> X + Send + Sync>;

/// An op of one's own, from `X`, which is a tensor or a tuple of tensors, to a `Tensor<S, T>`.
///
/// Making one is cheap and compiles no new plan, so a function that is generic over shapes can make it on each call.
///
/// ```
/// # use shapewise::prelude::*;
/// /// Rounds, but passes gradients on as if it had not.
/// fn straight_through<S: Shape>(x: &Tensor<S>) -> Tensor<S> {
///     CustomOp::composite("straight_through", Tensor::round).gradient(|_x, _y, dy| dy.clone()).call(x)
/// }
/// let x = Tensor::new([0.4f32, 1.6]);
/// assert_eq!(grad(&x, |x| straight_through(x).square().sum_all()).to_vec()?, [0.0, 4.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct CustomOp<X, S, T = f32> {
    name: Arc<str>,
    forward: Function<X, Tensor<S, T>>,
    /// `None` where autograd sees through `forward`.
    gradient: Option<Gradient<X, Tensor<S, T>>>,
}

impl<X, S: Shape, T: Element> CustomOp<X, S, T>
where
    X: Tensors<Owned = X> + Send + Sync + 'static,
{
    /// A composite of existing ops. It fuses and runs on every device, and has their gradient unless given another.
    pub fn composite(name: &str, forward: impl Fn(&X) -> Tensor<S, T> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), forward: Arc::new(forward), gradient: None }
    }

    /// An opaque kernel in Rust, which runs on the CPU as a part of the plan. It has no gradient unless given one.
    ///
    /// `sizes` gives the result's when the op is built. `kernel` gets the inputs evaluated, and gives the result's
    /// elements in row-major order. It may be called again for the same inputs, and not at all for a result that is
    /// empty or unused. If it fails or panics, that is an error of the evaluation, which names the op.
    /// It must take any parameter as an input: a step locks the model, so reading one in the kernel would hang.
    pub fn host(
        name: &str,
        sizes: impl Fn(&X) -> Sizes<S> + Send + Sync + 'static,
        kernel: impl Fn(&X) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> Self {
        let (name, kernel): (Arc<str>, _) = (name.into(), Arc::new(kernel));
        let for_forward = name.clone();
        let for_gradient = name.clone();
        let forward = move |inputs: &X| {
            let name = for_forward.clone();
            let kernel = kernel.clone();
            let sizes = sizes(inputs);
            let template = map_nodes(inputs, Node::placeholder);
            let shape = sizes.to_vec();
            let run = move |arrays: Vec<Array>| {
                let inputs = filled(&template, arrays.into_iter().map(on_cpu));
                let values = checked(&name, shape_error::attempt(|| kernel(&inputs)), &shape)?;
                Ok(Array::from_vec(values, &shape))
            };
            Tensor::wrap(Node::host(Arc::new(run), &nodes(inputs), &sizes, T::DTYPE))
        };
        let refuse = move |inputs: &X, _: &Tensor<S, T>, _: &Tensor<S, T>| {
            map_nodes(inputs, |input| missing_gradient(for_gradient.clone(), input))
        };
        Self { name, forward: Arc::new(forward), gradient: Some(Arc::new(refuse)) }
    }

    /// Gives it a gradient: from the inputs, the result and the result's gradient to the inputs' gradients.
    ///
    /// The rule builds graph, so it can use other custom ops and be differentiated again. What it gives for an
    /// input that holds no floats is not used. [`gradcheck`](crate::gradcheck) tests it.
    #[must_use]
    pub fn gradient(
        self,
        rule: impl Fn(&X, &Tensor<S, T>, &Tensor<S, T>) -> X + Send + Sync + 'static,
    ) -> Self {
        Self { gradient: Some(Arc::new(rule)), ..self }
    }

    /// Builds the op on `inputs`: `op.call(&x)` or `op.call((&a, &b))`.
    ///
    /// # Panics
    /// If it has a gradient rule, but uses a tensor that is being differentiated and is none of its inputs. When the
    /// gradient is built, if the rule gives one whose sizes are not its input's.
    #[track_caller]
    pub fn call(&self, inputs: impl Tensors<Owned = X>) -> Tensor<S, T> {
        let Some(rule) = self.gradient.clone() else {
            return (self.forward)(&map_nodes(&inputs, Node::clone));
        };
        let result = (self.forward)(&map_nodes(&inputs, |input| input.then(Op::Detach)));
        if result.node().scopes().refuse_to_cut("a custom op").is_err() {
            let problem = "it uses a tensor that is being differentiated; make that one of its inputs";
            return Tensor::checked(Err(Error::custom(format_args!("{}: {problem}", self.name))));
        }
        let name = self.name.clone();
        let template = map_nodes(&inputs, Node::placeholder);
        let gradients = move |inputs: &[&Node], y: &Node, dy: &Node| {
            let typed = filled(&template, inputs.iter().copied().cloned());
            let gradients = nodes(&rule(&typed, &Tensor::wrap(y.clone()), &Tensor::wrap(dy.clone())));
            match shape_error::report(check_gradients(&name, inputs, &gradients)) {
                Some(()) => gradients,
                None => inputs.iter().map(|input| input.zeros_like()).collect(),
            }
        };
        Tensor::wrap(result.node().with_gradient(&nodes(&inputs), Arc::new(gradients)))
    }
}

fn failure(name: &str, problem: String) -> Error {
    Error::op(name.to_owned(), problem)
}

fn checked<T>(name: &str, outcome: Result<Result<Vec<T>>>, shape: &[usize]) -> Result<Vec<T>> {
    let problem = match outcome {
        Ok(Ok(values)) if values.len() == count(shape) => return Ok(values),
        Ok(Ok(values)) => format!("gave {} elements for the shape {shape:?}", values.len()),
        Ok(Err(error)) => format!("failed: {error}"),
        Err(message) => format!("panicked: {message}"),
    };
    Err(failure(name, problem))
}

/// Stands for the gradient of `input`, and fails if that is ever needed.
fn missing_gradient(name: Arc<str>, input: &Node) -> Node {
    let problem = "has no gradient: give it one with `gradient`, or `detach` its inputs";
    input.failing_like(move || failure(&name, problem.to_owned()))
}

fn check_gradients(name: &str, inputs: &[&Node], gradients: &[Node]) -> Result<()> {
    let (needed, given): (Vec<_>, Vec<_>) =
        (inputs.iter().map(|input| input.shape()).collect(), gradients.iter().map(Node::shape).collect());
    if needed != given {
        let problem =
            format!("its inputs have the shapes {needed:?}, but its rule gives gradients of {given:?}");
        return Err(Error::custom(format_args!("{name}: {problem}")));
    }
    Ok(())
}

impl<X, S, T> Clone for CustomOp<X, S, T> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), forward: self.forward.clone(), gradient: self.gradient.clone() }
    }
}

impl<X, S, T> fmt::Debug for CustomOp<X, S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp {}", self.name)
    }
}
