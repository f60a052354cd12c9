//! The tensors in an ONNX file, and in the files beside it.

use std::collections::HashMap;
use std::path::{Component, Path};

use half::{bf16, f16};

use super::proto;
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::{Error, Result, short_name};
use crate::io::limits::MAX_AXES;
use crate::ir::{DType, Dims, Element};
use crate::memory::try_collect;

/// Far beyond any memory, and far enough below an address's limit that no stride or padding overflows.
const MAX_ELEMENTS: usize = 1 << 44;

/// By their numbers.
const TYPES: [&str; 27] = [
    "UNDEFINED",
    "FLOAT",
    "UINT8",
    "INT8",
    "UINT16",
    "INT16",
    "INT32",
    "INT64",
    "STRING",
    "BOOL",
    "FLOAT16",
    "DOUBLE",
    "UINT32",
    "UINT64",
    "COMPLEX64",
    "COMPLEX128",
    "BFLOAT16",
    "FLOAT8E4M3FN",
    "FLOAT8E4M3FNUZ",
    "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ",
    "UINT4",
    "INT4",
    "FLOAT4E2M1",
    "FLOAT8E8M0",
    "UINT2",
    "INT2",
];

pub(super) fn element_type(number: i64) -> Result<DType> {
    Ok(match usize::try_from(number).ok().and_then(|number| TYPES.get(number)) {
        Some(&"FLOAT") => DType::F32,
        Some(&"DOUBLE") => DType::F64,
        Some(&"FLOAT16") => DType::F16,
        Some(&"BFLOAT16") => DType::BF16,
        Some(&"INT64") => DType::I64,
        Some(&"INT32") => DType::I32,
        Some(&"UINT64") => DType::U64,
        Some(&"UINT32") => DType::U32,
        Some(&"UINT8") => DType::U8,
        Some(&"BOOL") => DType::Bool,
        Some(name) => return Err(Error::custom(format_args!("the element type {name} is not implemented"))),
        None => return Err(Error::custom(format_args!("the element type {number} is not implemented"))),
    })
}

/// Sizes that a tensor can have.
pub(super) fn checked_shape<N: TryInto<usize> + Copy + std::fmt::Debug>(sizes: &[N]) -> Result<Dims> {
    if sizes.len() > MAX_AXES {
        return Err(Error::custom(format_args!(
            "a shape has {} axes, and the limit is {MAX_AXES}",
            sizes.len()
        )));
    }
    let shape: Option<Dims> = sizes.iter().map(|&size| size.try_into().ok()).collect();
    let fits = |shape: &Dims| {
        shape.iter().fold(1usize, |len, &size| len.saturating_mul(size.max(1))) <= MAX_ELEMENTS
    };
    shape.filter(fits).ok_or_else(|| Error::custom(format_args!("no tensor can have the shape {sizes:?}")))
}

/// Reads the tensors of one model.
pub(super) struct Reader<'a> {
    /// The model's file.
    model: &'a Path,
    /// Its contents, which the tensors' raw data are parts of.
    contents: &'a Bytes,
    /// Each file of external data, with how many of its bytes no tensor has claimed.
    files: HashMap<std::path::PathBuf, (Bytes, usize)>,
}

impl<'a> Reader<'a> {
    pub fn new(model: &'a Path, contents: &'a Bytes) -> Self {
        Self { model, contents, files: HashMap::new() }
    }

    pub fn read(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        self.values(tensor).map_err(|error| {
            Error::custom(format_args!("in the tensor `{}`: {error}", short_name(&tensor.name)))
        })
    }

    fn values(&mut self, tensor: &proto::Tensor) -> Result<Array> {
        fn listed<T: Element>(values: impl ExactSizeIterator<Item = T>, shape: &[usize]) -> Result<Array> {
            if values.len() != crate::ir::count(shape) {
                return Err(Error::custom(format_args!(
                    "it has {} values for the shape {shape:?}",
                    values.len()
                )));
            }
            Ok(Array::from_vec(try_collect(values)?, shape))
        }
        let dtype = element_type(tensor.element_type.into())?;
        let shape = checked_shape(&tensor.sizes)?;
        let len = crate::ir::count(&shape) * dtype.size();
        if tensor.location == 1 {
            return Array::from_bytes(&self.external(tensor, len)?, ByteOrder::Little, dtype, &shape, false);
        }
        if !tensor.raw.is_empty() {
            if tensor.raw.len() != len {
                return Err(Error::custom(format_args!(
                    "it has {} bytes, and needs {len}",
                    tensor.raw.len()
                )));
            }
            // As a part of the file, whose pages are let go of once they are copied.
            let bytes = self.contents.part_under(&tensor.raw).expect("decoding copies no raw data");
            return Array::from_bytes(&bytes, ByteOrder::Little, dtype, &shape, false);
        }
        let ints = tensor.ints.iter().copied();
        match dtype {
            DType::F32 => listed(tensor.floats.iter().copied(), &shape),
            DType::F64 => listed(tensor.doubles.iter().copied(), &shape),
            DType::F16 => listed(ints.map(|bits| f16::from_bits(bits as u16)), &shape),
            DType::BF16 => listed(ints.map(|bits| bf16::from_bits(bits as u16)), &shape),
            DType::I64 => listed(tensor.longs.iter().copied(), &shape),
            DType::I32 => listed(ints, &shape),
            DType::U64 => listed(tensor.unsigned.iter().copied(), &shape),
            DType::U32 => listed(tensor.unsigned.iter().map(|&value| value as u32), &shape),
            DType::U8 => listed(ints.map(|value| value as u8), &shape),
            DType::Bool => listed(ints.map(|value| value != 0), &shape),
            other => Err(Error::custom(format_args!("a list of {other} is not implemented"))),
        }
    }

    fn external(&mut self, tensor: &proto::Tensor, len: usize) -> Result<Bytes> {
        let field = |key| tensor.external.iter().find(|pair| pair.key == key).map(|pair| &pair.value[..]);
        let number = |key, default| {
            let number = field(key).map_or(Ok(default), str::parse::<usize>);
            number.map_err(|_| Error::custom(format_args!("its external data's {key} is no number")))
        };
        let path = self.within_folder(field("location").unwrap_or_default())?;
        if number("length", len)? != len {
            return Err(Error::custom(format_args!(
                "its external data's length is not the {len} bytes that it needs"
            )));
        }
        if !self.files.contains_key(&path) {
            let bytes = Bytes::of_file(&path).map_err(Error::io("read", &path))?;
            self.files.insert(path.clone(), (bytes.clone(), bytes.len()));
        }
        let (bytes, unclaimed) = self.files.get_mut(&path).expect("it has just been opened");
        let part = bytes.part(number("offset", 0)?, len);
        // Tensors that overlapped could claim any multiple of the file's length.
        let (part, rest) = part
            .zip(unclaimed.checked_sub(len))
            .ok_or_else(|| Error::file(&path, "it is too short for the model"))?;
        *unclaimed = rest;
        Ok(part)
    }

    /// A link may lead to where the model's own file really is, as in the hub's cache, and nowhere else.
    fn within_folder(&self, location: &str) -> Result<std::path::PathBuf> {
        let model = self.model;
        let outside = || {
            Error::custom(format_args!(
                "its external data `{}` is no file within the model's folder",
                short_name(location)
            ))
        };
        if !Path::new(location)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(outside());
        }
        let real = |path: &Path| path.canonicalize().map_err(Error::io("read", path));
        let path = real(&model.with_file_name(location))?;
        let is_beside = |model: &Path| model.parent().is_some_and(|folder| path.starts_with(folder));
        let as_named = real(&model.with_file_name("."))?.join("model");
        if path.is_file() && (is_beside(&as_named) || is_beside(&real(model)?)) {
            Ok(path)
        } else {
            Err(outside())
        }
    }
}
