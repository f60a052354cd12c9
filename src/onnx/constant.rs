//! A file's tensors that are no weights.

use super::element::ElementType;
use super::fold::Small;
use super::packed::Packed;
use super::tensors::Stored;
use super::value::Edge;
use crate::backend::Array;
use crate::graph::Node;
use crate::ir::DType;

pub(super) struct Constant {
    element_type: ElementType,
    /// The array of its [`Stored`].
    leaf: Node,
    small: Option<Small>,
    packed: Option<Packed>,
}

impl From<Array> for Constant {
    fn from(array: Array) -> Self {
        Stored { element_type: array.dtype().into(), array }.into()
    }
}

impl From<Stored> for Constant {
    fn from(Stored { array, element_type }: Stored) -> Self {
        let mut small = Small::of(&array);
        if let Some(small) = &mut small
            && small.dtype != element_type.dtype()
        {
            small.values =
                small.values.iter().map(|byte| element_type.value_of(byte.to_int() as u8)).collect();
            small.dtype = element_type.dtype();
        }
        Self { element_type, leaf: Node::from_array(array, None), small, packed: None }
    }
}

impl Constant {
    /// `values` is a lazy node, which only an operator that cannot take `packed` evaluates.
    pub fn packed(values: Node, element_type: ElementType, packed: Packed) -> Self {
        Self { element_type, leaf: values, small: None, packed: Some(packed) }
    }

    pub fn edge(&self) -> Edge {
        if let Some(packed) = &self.packed {
            let mut edge = Edge::typed(&self.leaf, self.element_type);
            edge.origin = packed.origin();
            return edge;
        }
        let bytes = (self.leaf.dtype() == DType::U8).then(|| self.leaf.clone());
        let edge: Edge = match &self.small {
            Some(small) => small.clone().into(),
            None if self.leaf.dtype() == self.element_type.dtype() => self.leaf.clone().into(),
            // Anew for each call, so that the model never holds the wide values.
            None => self.element_type.values_of(&self.leaf).into(),
        };
        edge.stored_as(self.element_type, bytes)
    }
}
