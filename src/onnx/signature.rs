//! What a model takes and gives.

use std::fmt;

use super::element::ElementType;
use super::proto;
use super::tensors::checked_shape;
use super::value::{Edge, Value};
use crate::error::{Error, Escaped, Result, short_name};
use crate::graph::Node;
use crate::ir::DType;

#[derive(Clone, Debug)]
enum Axis {
    Fixed(usize),
    Named(String),
    Unknown,
}

/// An input or an output of a model. It prints like `input_ids i64 [batch, 128]`.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    element_type: ElementType,
    is_sequence: bool,
    is_optional: bool,
    /// `None` if not even their number is known.
    axes: Option<Vec<Axis>>,
}

impl Port {
    pub(super) fn new(info: &proto::ValueInfo) -> Result<Self> {
        let about = |error: &dyn fmt::Display| {
            Error::custom(format_args!("for `{}`, {error}", short_name(&info.name)))
        };
        let mut kind = info.kind.as_ref();
        let optional = kind.and_then(|kind| kind.optional.as_ref());
        kind = optional.map_or(kind, |optional| optional.element.as_deref());
        let sequence = kind.and_then(|kind| kind.sequence.as_ref());
        kind = sequence.map_or(kind, |sequence| sequence.element.as_deref());
        let tensor = kind.and_then(|kind| kind.tensor.as_ref());
        let tensor =
            tensor.ok_or_else(|| about(&"maps, sparse tensors and nested sequences are not implemented"))?;
        let axis = |axis: &proto::Axis| match axis.size.and_then(|size| size.try_into().ok()) {
            Some(size) => Axis::Fixed(size),
            None if axis.name.is_empty() || axis.name == "?" => Axis::Unknown,
            None => Axis::Named(axis.name.clone()),
        };
        Ok(Self {
            name: info.name.clone(),
            element_type: ElementType::of(tensor.element_type.into()).map_err(|error| about(&error))?,
            is_sequence: sequence.is_some(),
            is_optional: optional.is_some(),
            axes: tensor.shape.as_ref().map(|shape| shape.axes.iter().map(axis).collect()),
        })
    }

    /// Its name in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type of the tensors that hold it.
    pub fn dtype(&self) -> DType {
        self.element_type.dtype()
    }

    /// Its element type in the file, which may be narrower.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// Whether it is a [sequence](Value::sequence) of such tensors.
    pub fn is_sequence(&self) -> bool {
        self.is_sequence
    }

    /// Whether it may be [absent](Value::absent).
    pub fn is_optional(&self) -> bool {
        self.is_optional
    }

    /// A stack of none of these, in which sizes that the file leaves open are 0.
    pub(super) fn empty_stack(&self) -> Result<Edge> {
        let sizes =
            self.axes.iter().flatten().map(|axis| if let Axis::Fixed(size) = axis { *size } else { 0 });
        let shape = checked_shape(&[0].into_iter().chain(sizes).collect::<Vec<_>>())?;
        Ok(Edge::typed(&Node::constant(0.0, &shape, self.dtype()), self.element_type))
    }

    /// Whether `value` is one such tensor, apart from its named sizes.
    fn admits(&self, value: &Value) -> bool {
        let fits = |(axis, size): (&Axis, &usize)| !matches!(axis, Axis::Fixed(fixed) if fixed != size);
        let sizes = value.sizes();
        value.node().is_ok_and(|node| node.dtype() == self.dtype())
            && self
                .axes
                .as_ref()
                .is_none_or(|axes| axes.len() == sizes.len() && axes.iter().zip(sizes).all(fits))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |axis: &Axis| match axis {
            Axis::Fixed(size) => size.to_string(),
            Axis::Named(name) => Escaped(name).to_string(),
            Axis::Unknown => "?".to_owned(),
        };
        let axes = self
            .axes
            .as_ref()
            .map_or("..".to_owned(), |axes| axes.iter().map(axis).collect::<Vec<_>>().join(", "));
        let optional = if self.is_optional { "optional " } else { "" };
        let sequence = if self.is_sequence { "sequence of " } else { "" };
        write!(f, "{} {optional}{sequence}{} [{axes}]", Escaped(&self.name), self.element_type)
    }
}

/// Axes of one name must have one size.
pub(super) fn check(ports: &[Port], inputs: &[Value]) -> Result<(), String> {
    if ports.len() != inputs.len() {
        return Err(format!("it takes {} inputs, but is given {}", ports.len(), inputs.len()));
    }
    let mut named: Vec<(&str, usize)> = Vec::new();
    for (port, input) in ports.iter().zip(inputs) {
        let mismatch = |given: &Value| format!("it takes `{port}`, but is given {}", given.description());
        match input.elements() {
            _ if port.is_optional && input.is_absent() => continue,
            // The tensors of a sequence may differ in their named sizes.
            Some(elements) if port.is_sequence => match elements.iter().find(|element| !port.admits(element))
            {
                Some(other) => return Err(format!("{} in it", mismatch(other))),
                None => continue,
            },
            _ if port.is_sequence || !port.admits(input) => return Err(mismatch(input)),
            _ => {}
        }
        for (axis, &size) in port.axes.iter().flatten().zip(input.sizes()) {
            let Axis::Named(name) = axis else { continue };
            match named.iter().find(|(known, _)| known == name) {
                Some((_, earlier)) if *earlier != size => {
                    return Err(format!(
                        "{}, and `{}` has been {earlier} before",
                        mismatch(input),
                        Escaped(name)
                    ));
                }
                _ => named.push((name, size)),
            }
        }
    }
    Ok(())
}
