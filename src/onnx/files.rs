//! A model's inputs and outputs in files of tensors.

use std::collections::HashMap;
use std::path::Path;

use super::{ElementType, Port, Value};
use crate::error::Result;
use crate::io::{NamedTensors, TensorFile};
use crate::ir::with_element;
use crate::shape::Any;

impl Port {
    /// The tensor of its name in `file`, converted to its element type.
    ///
    /// # Errors
    /// If there is none, or it cannot be read.
    pub fn read(&self, file: &TensorFile) -> Result<Value> {
        let value: Value = with_element!(self.dtype(), T => file.get::<Any, T>(self.name())?.into());
        Ok(value.cast(self.element_type()))
    }
}

/// Saves values under their names, for `numpy.load`. A type that NumPy lacks becomes an integer of 8 bits, or `f32`.
///
/// # Errors
/// As for [`NamedTensors::save_npz`].
pub fn save_npz<'a>(
    path: impl AsRef<Path>,
    values: impl IntoIterator<Item = (&'a str, &'a Value)>,
) -> Result<()> {
    let (mut tensors, mut codes) = (NamedTensors::new(), HashMap::new());
    for (name, value) in values {
        tensors.push(name.to_owned(), value.node().clone());
        codes.extend(numpy_code(value.element_type()).map(|code| (name.to_owned(), code)));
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
