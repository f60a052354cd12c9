//! What a model takes and gives.

use std::fmt;

use super::element::ElementType;
use super::proto;
use super::value::Value;
use crate::error::{Error, Escaped, Result, short_name};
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
    /// `None` if not even their number is known.
    axes: Option<Vec<Axis>>,
}

impl Port {
    pub(super) fn new(info: &proto::ValueInfo) -> Result<Self> {
        let about = |error: &dyn fmt::Display| {
            Error::custom(format_args!("for `{}`, {error}", short_name(&info.name)))
        };
        let tensor = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
        let tensor =
            tensor.ok_or_else(|| about(&"sequences, maps and optional values are not implemented"))?;
        let axis = |axis: &proto::Axis| match axis.size.and_then(|size| size.try_into().ok()) {
            Some(size) => Axis::Fixed(size),
            None if axis.name.is_empty() || axis.name == "?" => Axis::Unknown,
            None => Axis::Named(axis.name.clone()),
        };
        Ok(Self {
            name: info.name.clone(),
            element_type: ElementType::of(tensor.element_type.into()).map_err(|error| about(&error))?,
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
        write!(f, "{} {} [{axes}]", Escaped(&self.name), self.element_type)
    }
}

/// Axes of one name must have one size.
pub(super) fn check(ports: &[Port], inputs: &[Value]) -> Result<(), String> {
    if ports.len() != inputs.len() {
        return Err(format!("it takes {} inputs, but is given {}", ports.len(), inputs.len()));
    }
    let mut named: Vec<(&str, usize)> = Vec::new();
    for (port, input) in ports.iter().zip(inputs) {
        let mismatch =
            || format!("it takes `{port}`, but is given {} {:?}", input.element_type(), input.sizes());
        if port.dtype() != input.dtype()
            || port.axes.as_ref().is_some_and(|axes| axes.len() != input.sizes().len())
        {
            return Err(mismatch());
        }
        for (axis, &size) in port.axes.iter().flatten().zip(input.sizes()) {
            match axis {
                Axis::Fixed(fixed) if *fixed != size => return Err(mismatch()),
                Axis::Named(name) => match named.iter().find(|(known, _)| known == name) {
                    Some((_, earlier)) if *earlier != size => {
                        return Err(format!(
                            "{}, and `{}` has been {earlier} before",
                            mismatch(),
                            Escaped(name)
                        ));
                    }
                    _ => named.push((name, size)),
                },
                _ => {}
            }
        }
    }
    Ok(())
}
