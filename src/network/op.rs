//! Ops whose operands are checked at run time.

use std::sync::Arc;

use crate::backend::Array;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::io::first_out_of_range;
use crate::ir::{DType, Element, with_element};
use crate::memory::try_collect;
use crate::shape::Shape;
use crate::tensor::shape_error;
use crate::tensor::tensors::for_each_tuple;
use crate::tensor::{CustomOp, DynTensor, Tensor, Tensors, grad};

/// What a plugin can take: a tensor of any shape and element type, or a tuple of them.
///
/// All that passes by name is f32, which holds whole numbers below 2^24 exactly. It is cast to the type that the
/// plugin takes. A larger number for an integer type, or one that it cannot hold, is an error at evaluation.
pub trait Operands: Tensors<Owned = Self> + Sized {
    #[doc(hidden)]
    const COUNT: usize;
    #[doc(hidden)]
    fn from_dyn(tensors: &[&DynTensor]) -> Result<Self>;
}

impl<S: Shape, T: Element> Operands for Tensor<S, T> {
    const COUNT: usize = 1;

    fn from_dyn(tensors: &[&DynTensor]) -> Result<Self> {
        let node = tensors[0].node();
        S::AXES.admit(node.shape()).map_err(|problem| Error::shape("the input does not fit", problem))?;
        Ok(Self::wrap(converted(node, T::DTYPE)))
    }
}

/// From here on, several whole numbers round to one f32.
const FIRST_INEXACT: f32 = 16_777_216.0;

fn converted(node: &Node, dtype: DType) -> Node {
    if dtype.is_float() || dtype == DType::Bool {
        return node.cast(dtype);
    }
    // A cast would make a valid index of 2.5, of NaN, and in an unsigned type of -1.
    let convert = move |inputs: Vec<Array>| {
        if let Some(value) = first_out_of_range(&inputs[0], dtype) {
            return Err(Error::invalid_input(format!(
                "ids and labels must be whole numbers that fit {dtype}, but one is {value}"
            )));
        }
        let values = inputs[0].to_vec::<f32>()?;
        if let Some(value) = values.iter().find(|value| value.abs() >= FIRST_INEXACT) {
            return Err(Error::invalid_input(format!(
                "ids and labels pass between named components as f32, which is exact only below 2^24, but one is \
                 about {value}; use a typed model"
            )));
        }
        with_element!(dtype, T => {
            let values = values.into_iter().map(|value| T::from_scalar(value.to_scalar()));
            Ok(Array::from_vec(try_collect(values)?, &inputs[0].layout().shape))
        })
    };
    Node::host(Arc::new(convert), std::slice::from_ref(node), node.shape(), dtype)
}

macro_rules! tuple_of_operands {
    ($($position:tt $type:ident)*) => {
        impl<$($type: Operands),*> Operands for ($($type,)*) {
            const COUNT: usize = 0 $(+ $type::COUNT)*;

            fn from_dyn(mut tensors: &[&DynTensor]) -> Result<Self> {
                Ok(($($type::from_dyn(tensors.split_off(..$type::COUNT).unwrap_or_default())?,)*))
            }
        }
    };
}
for_each_tuple!(tuple_of_operands);

type Function = dyn Fn(&[&DynTensor]) -> Result<DynTensor> + Send + Sync;

/// An op for a [`Registry`](super::Registry): a function of tensors, or a [`CustomOp`], which converts `into` one.
#[derive(Clone)]
pub struct OpPlugin {
    operands: usize,
    function: Arc<Function>,
}

crate::opaque::debug_as_name!([] OpPlugin);

impl OpPlugin {
    /// From a function, with the gradient of the ops that it is made of. Its shapes may be typed.
    pub fn new<X: Operands, S: Shape, T: Element>(
        function: impl Fn(&X) -> Tensor<S, T> + Send + Sync + 'static,
    ) -> Self {
        let function = move |inputs: &[&DynTensor]| Ok(function(&X::from_dyn(inputs)?).cast().into_dyn());
        Self { operands: X::COUNT, function: Arc::new(function) }
    }

    /// Builds the op. Gradients pass through it as through any other.
    ///
    /// # Errors
    /// If the number of inputs or their shapes do not fit it.
    pub fn forward(&self, inputs: &[&DynTensor]) -> Result<DynTensor> {
        if inputs.len() != self.operands {
            return Err(Error::shape(
                "op",
                format!("it takes {} inputs, but is given {}", self.operands, inputs.len()),
            ));
        }
        shape_error::attempt(|| (self.function)(inputs))
            .map_err(|problem| Error::shape("op", problem.to_string()))?
    }

    /// The gradient of each input, given that of the result.
    ///
    /// # Errors
    /// As for [`forward`](Self::forward), or if `d_result` does not have the result's shape.
    pub fn backward(&self, inputs: &[&DynTensor], d_result: &DynTensor) -> Result<Vec<DynTensor>> {
        let mut outcome = Ok(());
        let gradients = grad(inputs, |inputs| {
            let result = self.forward(&inputs.iter().collect::<Vec<_>>()).and_then(|result| {
                let mismatch =
                    || format!("its result is {}, but the result's gradient is {}", result.raw, d_result.raw);
                if result.sizes() == d_result.sizes() {
                    Ok(result)
                } else {
                    Err(Error::shape("op", mismatch()))
                }
            });
            result.map(|result| (result * d_result).sum_all()).unwrap_or_else(|error| {
                outcome = Err(error);
                Tensor::zeros()
            })
        });
        outcome.map(|()| gradients)
    }
}

impl<X: Operands + Send + Sync + 'static, S: Shape, T: Element> From<CustomOp<X, S, T>> for OpPlugin {
    fn from(op: CustomOp<X, S, T>) -> Self {
        Self::new(move |inputs: &X| op.call(inputs))
    }
}
