//! The JSON header of a safetensors file. It is parsed as a stream, which stops at the first thing beyond a limit;
//! the `safetensors` crate's own parser first buffers all of it, in many times its size.

use std::collections::BTreeMap;
use std::fmt;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::error::short_name;
use crate::io::limits::{MAX_AXES, MAX_TENSORS, check_name, check_tensors};

pub(in crate::io) const METADATA: &str = "__metadata__";

#[derive(Default)]
pub(super) struct Header {
    pub metadata: BTreeMap<String, String>,
    pub tensors: Vec<(String, TensorInfo)>,
}

#[derive(serde::Deserialize)]
struct Description {
    dtype: Dtype,
    shape: Shape,
    data_offsets: (usize, usize),
}

#[derive(Default)]
struct Shape(Vec<usize>);

#[derive(Default)]
struct Metadata(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut has_metadata = false;
        while let Some(name) = fields.next_key::<String>()? {
            if name == METADATA {
                if has_metadata {
                    return Err(Error::duplicate_field(METADATA));
                }
                has_metadata = true;
                self.metadata = fields.next_value::<Option<Metadata>>()?.unwrap_or_default().0;
                continue;
            }
            check_name(&name).map_err(Error::custom)?;
            check_tensors(self.tensors.len() + 1).map_err(Error::custom)?;
            let Description { dtype, shape: Shape(shape), data_offsets } = fields
                .next_value()
                .map_err(|error| Error::custom(format_args!("in `{}`: {error}", short_name(&name))))?;
            self.tensors.push((name, TensorInfo { dtype, shape, data_offsets }));
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of sizes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Self, A::Error> {
        while let Some(size) = sizes.next_element()? {
            if self.0.len() == MAX_AXES {
                return Err(Error::custom(format_args!("it has too many axes, and the limit is {MAX_AXES}")));
            }
            self.0.push(size);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Metadata {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        for _ in 0..=MAX_TENSORS {
            let Some((key, value)) = entries.next_entry()? else { return Ok(self) };
            self.0.insert(key, value);
        }
        Err(Error::custom(format_args!(
            "its metadata has more than {MAX_TENSORS} entries, which is the limit"
        )))
    }
}
