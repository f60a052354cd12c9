//! What flows along the edges of a graph.

use std::cell::OnceCell;
use std::rc::Rc;

use super::element::ElementType;
use super::fold::Small;
use super::item::Item;
use super::origin::Origin;
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Element, Scalar, with_element};
use crate::shape::Shape;
use crate::tensor::{Tensor, raw};

/// A tensor of any shape and element type. Make one with `From`.
///
/// A few models also take or give sequences of tensors, or optional values that are absent.
#[derive(Clone)]
pub struct Value(Content);

#[derive(Clone)]
enum Content {
    Tensor(Node, ElementType),
    Sequence(Vec<Value>),
    Absent,
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Value {}", self.description())
    }
}

impl<S: Shape, T: Element> From<Tensor<S, T>> for Value {
    fn from(tensor: Tensor<S, T>) -> Self {
        Self(Content::Tensor(tensor.node().clone(), T::DTYPE.into()))
    }
}

impl From<&Edge> for Value {
    fn from(edge: &Edge) -> Self {
        Self(Content::Tensor(edge.node().clone(), edge.element_type()))
    }
}

impl From<&Item> for Value {
    fn from(item: &Item) -> Self {
        match item {
            Item::Tensor(edge) => edge.into(),
            Item::Sequence(_) => Self::sequence(item.edges()),
            Item::Absent => Self::absent(),
        }
    }
}

impl Value {
    /// A sequence of tensors, whose shapes may differ.
    pub fn sequence(tensors: impl IntoIterator<Item: Into<Self>>) -> Self {
        Self(Content::Sequence(tensors.into_iter().map(Into::into).collect()))
    }

    /// An optional value that is not there. One that is there is just that value.
    pub fn absent() -> Self {
        Self(Content::Absent)
    }

    /// Its tensors, if it is a sequence.
    pub fn elements(&self) -> Option<&[Self]> {
        if let Content::Sequence(elements) = &self.0 { Some(elements) } else { None }
    }

    /// Whether it is an optional value that is not there.
    pub fn is_absent(&self) -> bool {
        matches!(self.0, Content::Absent)
    }

    /// Those of its axes. What is no tensor has none.
    pub fn sizes(&self) -> &[usize] {
        if let Content::Tensor(node, _) = &self.0 { node.shape() } else { &[] }
    }

    /// The element type of its tensors, and `f32` if it has none.
    pub fn dtype(&self) -> DType {
        self.element_type().dtype()
    }

    /// Its element type in the graph, which may be narrower than that of its tensors.
    pub fn element_type(&self) -> ElementType {
        match &self.0 {
            Content::Tensor(_, element_type) => *element_type,
            _ => self.elements().and_then(<[Self]>::first).map_or(DType::F32.into(), Self::element_type),
        }
    }

    /// The same values on `device`.
    ///
    /// # Errors
    /// As for [`Tensor::to_device`].
    pub fn to_device(&self, device: Device) -> Result<Self> {
        Ok(Self(match &self.0 {
            Content::Tensor(node, element_type) => {
                Content::Tensor(raw::to_device(node, device)?, *element_type)
            }
            Content::Sequence(all) => {
                Content::Sequence(all.iter().map(|it| it.to_device(device)).collect::<Result<_>>()?)
            }
            Content::Absent => Content::Absent,
        }))
    }

    /// Converted as by ONNX's `Cast`.
    #[must_use]
    pub fn cast(&self, element_type: ElementType) -> Self {
        match &self.0 {
            Content::Tensor(node, own) if *own != element_type => {
                // Infinities of FLOAT8E5M2 stay what they are.
                let saturates = element_type != ElementType::F8E5M2;
                Self(Content::Tensor(element_type.convert(node, saturates), element_type))
            }
            Content::Sequence(all) => Self::sequence(all.iter().map(|it| it.cast(element_type))),
            _ => self.clone(),
        }
    }

    /// As a tensor, whose shape may be [`Any`](crate::shape::Any).
    ///
    /// # Errors
    /// If it is no tensor, or has another shape or element type.
    pub fn typed<S: Shape, T: Element>(&self) -> Result<Tensor<S, T>> {
        let node = self.node()?;
        if node.dtype() != T::DTYPE {
            return Err(Error::shape(
                "typed",
                format!("the value is {}, and not {}", node.dtype(), T::DTYPE),
            ));
        }
        crate::DynTensor::<T>::wrap(node.clone()).typed()
    }

    pub(super) fn description(&self) -> String {
        match &self.0 {
            Content::Tensor(node, element_type) => format!("{element_type} {:?}", node.shape()),
            Content::Sequence(all) => format!("a sequence of {}", all.len()),
            Content::Absent => "nothing".to_owned(),
        }
    }

    pub(super) fn node(&self) -> Result<&Node> {
        match &self.0 {
            Content::Tensor(node, _) => Ok(node),
            _ => Err(Error::custom(format_args!("the value is {}, and no tensor", self.description()))),
        }
    }

    pub(super) fn edge(&self) -> Result<Edge> {
        Ok(Edge::typed(self.node()?, self.element_type()))
    }

    pub(super) fn item(&self) -> Result<Item> {
        match &self.0 {
            Content::Tensor(..) => self.edge().map(Item::Tensor),
            Content::Sequence(all) => Item::sequence_of(
                all.iter().map(Self::edge).collect::<Result<Vec<_>>>()?.into_iter().map(Rc::new),
            ),
            Content::Absent => Ok(Item::Absent),
        }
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
