//! What flows along the edges of a graph.

use std::cell::OnceCell;

use super::element::ElementType;
use super::fold::Small;
use super::origin::Origin;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Element, Scalar, with_element};
use crate::shape::Shape;
use crate::tensor::{Tensor, raw};

/// A tensor of any shape and element type. Make one with `From`.
#[derive(Clone)]
pub struct Value {
    node: Node,
    element_type: ElementType,
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value {} {:?}", self.element_type, self.sizes())
    }
}

impl<S: Shape, T: Element> From<Tensor<S, T>> for Value {
    fn from(tensor: Tensor<S, T>) -> Self {
        Self { node: tensor.node().clone(), element_type: T::DTYPE.into() }
    }
}

impl From<&Edge> for Value {
    fn from(edge: &Edge) -> Self {
        Self { node: edge.node().clone(), element_type: edge.element_type() }
    }
}

impl From<&Value> for Edge {
    fn from(value: &Value) -> Self {
        Self::typed(&value.node, value.element_type)
    }
}

impl Value {
    /// Those of its axes.
    pub fn sizes(&self) -> &[usize] {
        self.node.shape()
    }

    /// The element type of its tensor.
    pub fn dtype(&self) -> DType {
        self.node.dtype()
    }

    /// Its element type in the graph, which may be narrower than that of its tensor.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The same values on `device`.
    ///
    /// # Errors
    /// As for [`Tensor::to_device`].
    pub fn to_device(&self, device: Device) -> Result<Self> {
        Ok(Self { node: raw::to_device(&self.node, device)?, ..*self })
    }

    pub(super) fn node(&self) -> &Node {
        &self.node
    }

    /// Converted as by ONNX's `Cast`.
    #[must_use]
    pub fn cast(&self, element_type: ElementType) -> Self {
        if element_type == self.element_type {
            return self.clone();
        }
        // Infinities of FLOAT8E5M2 stay what they are.
        let saturates = element_type != ElementType::F8E5M2;
        Self { node: element_type.convert(&self.node, saturates), element_type }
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
        crate::DynTensor::<T>::wrap(self.node.clone()).typed()
    }
}

/// A value while a graph is being built.
#[derive(Clone)]
pub(super) struct Edge {
    /// Most small values only ever decide shapes, and never become nodes.
    node: OnceCell<Node>,
    pub small: Option<Small>,
    pub origin: Origin,
    /// Its element type, if that is not the node's.
    narrow: Option<ElementType>,
    bytes: Option<Node>,
}

impl From<Node> for Edge {
    fn from(node: Node) -> Self {
        Self { node: node.into(), small: None, origin: Origin::Other, narrow: None, bytes: None }
    }
}

impl From<Small> for Edge {
    fn from(small: Small) -> Self {
        Self { node: OnceCell::new(), small: Some(small), origin: Origin::Other, narrow: None, bytes: None }
    }
}

impl Edge {
    /// For a node whose values all fit `element_type`.
    pub fn typed(node: &Node, element_type: ElementType) -> Self {
        Self::from(node.cast(element_type.dtype())).stored_as(element_type, None)
    }

    /// For a constant of the file.
    pub fn stored_as(self, element_type: ElementType, bytes: Option<Node>) -> Self {
        Self { narrow: (!element_type.is_native()).then_some(element_type), bytes, ..self }
    }

    pub fn element_type(&self) -> ElementType {
        let dtype = || self.small.as_ref().map_or_else(|| self.node().dtype(), |small| small.dtype);
        self.narrow.unwrap_or_else(|| dtype().into())
    }

    pub fn narrow_type(&self) -> Option<ElementType> {
        self.narrow
    }

    /// For a constant of up to 8 bits: the leaf that the model keeps, with a byte for each value. Integers with a sign are
    /// in two's complement.
    #[allow(dead_code)]
    pub fn stored_bytes(&self) -> Option<&Node> {
        self.bytes.as_ref()
    }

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
