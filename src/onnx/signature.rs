//! What a model takes and gives.

use std::fmt;

use super::{proto, tensors};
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
    dtype: DType,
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
            dtype: tensors::element_type(tensor.element_type.into()).map_err(|error| about(&error))?,
            axes: tensor.shape.as_ref().map(|shape| shape.axes.iter().map(axis).collect()),
        })
    }

    /// Its name in the graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its element type.
    pub fn dtype(&self) -> DType {
        self.dtype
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
        write!(f, "{} {} [{axes}]", Escaped(&self.name), self.dtype)
    }
}

/// Axes of one name must have one size.
pub(super) fn check(ports: &[Port], inputs: &[&Node]) -> Result<(), String> {
    if ports.len() != inputs.len() {
        return Err(format!("it takes {} inputs, but is given {}", ports.len(), inputs.len()));
    }
    let mut named: Vec<(&str, usize)> = Vec::new();
    for (port, input) in ports.iter().zip(inputs) {
        let mismatch = || format!("it takes `{port}`, but is given {} {:?}", input.dtype(), input.shape());
        if port.dtype != input.dtype() || port.axes.as_ref().is_some_and(|axes| axes.len() != input.rank()) {
            return Err(mismatch());
        }
        for (axis, &size) in port.axes.iter().flatten().zip(input.shape()) {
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
