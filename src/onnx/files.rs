//! A model's inputs and outputs in files of tensors. Those of a sequence `x` are `x.0`, `x.1` and so on, and an optional
//! value that is absent has none.

use std::collections::HashMap;
use std::path::Path;

use super::{ElementType, Port, Value};
use crate::error::Result;
use crate::io::{NamedTensors, TensorFile};
use crate::ir::with_element;
use crate::shape::Any;

impl Port {
    /// The tensor of its name in `file`, converted to its element type. For a sequence `x` it takes `x.0`, `x.1` and so on,
    /// and an optional value is absent if the file lacks it.
    ///
    /// # Errors
    /// If a tensor is missing, or cannot be read.
    pub fn read(&self, file: &TensorFile) -> Result<Value> {
        let tensor = |name: &str| {
            let value: Value = with_element!(self.dtype(), T => file.get::<Any, T>(name)?.into());
            Ok(value.cast(self.element_type()))
        };
        let numbered =
            (0..).map(|at| format!("{}.{at}", self.name())).take_while(|name| file.entry(name).is_some());
        let names: Vec<String> =
            if self.is_sequence() { numbered.collect() } else { vec![self.name().to_owned()] };
        if self.is_optional() && names.first().is_none_or(|name| file.entry(name).is_none()) {
            Ok(Value::absent())
        } else if self.is_sequence() {
            Ok(Value::sequence(names.iter().map(|name| tensor(name)).collect::<Result<Vec<_>>>()?))
        } else {
            tensor(self.name())
        }
    }
}

/// Saves values for `numpy.load`, under the names that [`Port::read`] looks for. A type that NumPy lacks becomes an integer
/// of 8 bits, or `f32`.
///
/// # Errors
/// As for [`NamedTensors::save_npz`].
pub fn save_npz<'a>(
    path: impl AsRef<Path>,
    values: impl IntoIterator<Item = (&'a str, &'a Value)>,
) -> Result<()> {
    let (mut tensors, mut codes) = (NamedTensors::new(), HashMap::new());
    for (name, value) in values {
        let named: Vec<(String, &Value)> = match value.elements() {
            Some(elements) => (0..).map(|at| format!("{name}.{at}")).zip(elements).collect(),
            None if value.is_absent() => Vec::new(),
            None => vec![(name.to_owned(), value)],
        };
        for (name, value) in named {
            tensors.push(name.clone(), value.node()?.clone());
            codes.extend(numpy_code(value.element_type()).map(|code| (name, code)));
        }
    }
    tensors.save_narrowed_npz(path.as_ref(), &codes)
}

/// For the integers that tensors lack.
fn numpy_code(element_type: ElementType) -> Option<&'static str> {
    match element_type {
        ElementType::I16 => Some("i2"),
        ElementType::U16 => Some("u2"),
        ElementType::I8 | ElementType::I4 | ElementType::I2 => Some("i1"),
        ElementType::U4 | ElementType::U2 => Some("u1"),
        _ => None,
    }
}
