//! What flows along the edges of a graph.

use std::cell::OnceCell;

use super::fold::Small;
use super::origin::Origin;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Element, Scalar, with_element};
use crate::shape::Shape;
use crate::tensor::Tensor;

/// A tensor of any shape and element type. Make one with `From`.
#[derive(Clone)]
pub struct Value(pub(super) Node);

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value {} {:?}", self.dtype(), self.sizes())
    }
}

impl<S: Shape, T: Element> From<Tensor<S, T>> for Value {
    fn from(tensor: Tensor<S, T>) -> Self {
        Self(tensor.node().clone())
    }
}

impl Value {
    /// Those of its axes.
    pub fn sizes(&self) -> &[usize] {
        self.0.shape()
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// As a tensor, whose shape may be [`Any`](crate::shape::Any).
    ///
    /// # Errors
    /// If it has another shape or element type.
    pub fn typed<S: Shape, T: Element>(&self) -> Result<Tensor<S, T>> {
        if self.dtype() != T::DTYPE {
            return Err(Error::shape(
                "typed",
                format!("the value is {}, and not {}", self.dtype(), T::DTYPE),
            ));
        }
        crate::DynTensor::<T>::wrap(self.0.clone()).typed()
    }
}

/// A value while a graph is being built.
#[derive(Clone)]
pub(super) struct Edge {
    /// Most small values only ever decide shapes, and never become nodes.
    node: OnceCell<Node>,
    pub small: Option<Small>,
    pub origin: Origin,
}

impl From<Node> for Edge {
    fn from(node: Node) -> Self {
        Self { node: node.into(), small: None, origin: Origin::Other }
    }
}

impl From<Small> for Edge {
    fn from(small: Small) -> Self {
        Self { node: OnceCell::new(), small: Some(small), origin: Origin::Other }
    }
}

impl Edge {
    pub fn node(&self) -> &Node {
        self.node.get_or_init(|| self.small.as_ref().expect("an edge has one or the other").to_node())
    }

    pub fn shape(&self) -> &[usize] {
        self.small.as_ref().map_or_else(|| self.node().shape(), |small| &small.shape)
    }

    /// Unless they have been folded, this evaluates them.
    pub fn values(&self) -> Result<Vec<Scalar>> {
        const MOST: usize = 1 << 20;
        if let Some(small) = &self.small {
            return Ok(small.values.to_vec());
        }
        if self.node().len() > MOST {
            return Err(Error::custom(format_args!("a list of settings has the shape {:?}", self.shape())));
        }
        let array = self.node().array()?;
        with_element!(array.dtype(), T => Ok(array.to_vec::<T>()?.into_iter().map(|value| value.to_scalar()).collect()))
    }

    /// Its one value, if that is known without running anything.
    pub fn number(&self) -> Option<f64> {
        match self.small.as_ref()?.values[..] {
            [only] => Some(only.to_f64()),
            _ => None,
        }
    }
}
