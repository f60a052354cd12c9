//! The tensors in an ONNX file, and in the files beside it.

use std::collections::HashMap;
use std::path::{Component, Path};

use half::{bf16, f16};

use super::element::ElementType;
use super::proto;
use crate::backend::{Array, ByteOrder, Bytes};
use crate::error::{Error, Result, short_name};
use crate::io::limits::MAX_AXES;
use crate::ir::{DType, Dims, Element, count};
use crate::memory::try_collect;

/// Far beyond any memory, and far enough below an address's limit that no stride or padding overflows.
const MAX_ELEMENTS: usize = 1 << 44;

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

fn listed<T: Element>(values: impl ExactSizeIterator<Item = T>, shape: &[usize]) -> Result<Array> {
    if values.len() != count(shape) {
        return Err(Error::custom(format_args!("it has {} values for the shape {shape:?}", values.len())));
    }
    Ok(Array::from_vec(try_collect(values)?, shape))
}

/// A tensor of a file. A narrow type of up to 8 bits has a byte for each value, and any other has its values.
pub(super) struct Stored {
    pub array: Array,
    pub element_type: ElementType,
}

/// Reads the tensors of one model.
pub(super) struct Reader<'a> {
    /// The model's file, if it has one.
    model: Option<&'a Path>,
    /// Its contents, which the tensors' raw data are parts of.
    contents: &'a Bytes,
    /// Each file of external data, with how many of its bytes no tensor has claimed.
    files: HashMap<std::path::PathBuf, (Bytes, usize)>,
}

impl<'a> Reader<'a> {
    pub fn new(model: Option<&'a Path>, contents: &'a Bytes) -> Self {
        Self { model, contents, files: HashMap::new() }
    }

    pub fn read(&mut self, tensor: &proto::Tensor) -> Result<Stored> {
        self.stored(tensor).map_err(|error| {
            Error::custom(format_args!("in the tensor `{}`: {error}", short_name(&tensor.name)))
        })
    }

    fn stored(&mut self, tensor: &proto::Tensor) -> Result<Stored> {
        let element_type = ElementType::of(tensor.element_type.into())?;
        let shape = checked_shape(&tensor.sizes)?;
        let array = match element_type {
            ElementType::Native(dtype) => self.native(tensor, dtype, &shape)?,
            ElementType::I16 | ElementType::U16 => self.words(tensor, element_type, &shape)?,
            _ if element_type.bits() == 8 => self.native(tensor, DType::U8, &shape)?,
            _ => self.unpacked(tensor, element_type, &shape)?,
        };
        Ok(Stored { array, element_type })
    }

    /// Its `len` bytes, unless it has a list of numbers instead.
    fn raw(&mut self, tensor: &proto::Tensor, len: usize) -> Result<Option<Bytes>> {
        if tensor.location == 1 {
            return self.external(tensor, len).map(Some);
        }
        match tensor.raw.len() {
            0 => Ok(None),
            // As a part of the file, whose pages are let go of once they are copied.
            found if found == len => {
                Ok(Some(self.contents.part_under(&tensor.raw).expect("decoding copies no raw data")))
            }
            found => Err(Error::custom(format_args!("it has {found} bytes, and needs {len}"))),
        }
    }

    fn native(&mut self, tensor: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Array> {
        if let Some(bytes) = self.raw(tensor, count(shape) * dtype.size())? {
            return Array::from_bytes(&bytes, ByteOrder::Little, dtype, shape, false);
        }
        let ints = tensor.ints.iter().copied();
        match dtype {
            DType::F32 => listed(tensor.floats.iter().copied(), shape),
            DType::F64 => listed(tensor.doubles.iter().copied(), shape),
            DType::F16 => listed(ints.map(|bits| f16::from_bits(bits as u16)), shape),
            DType::BF16 => listed(ints.map(|bits| bf16::from_bits(bits as u16)), shape),
            DType::I64 => listed(tensor.longs.iter().copied(), shape),
            DType::I32 => listed(ints, shape),
            DType::U64 => listed(tensor.unsigned.iter().copied(), shape),
            DType::U32 => listed(tensor.unsigned.iter().map(|&value| value as u32), shape),
            DType::U8 => listed(ints.map(|value| value as u8), shape),
            DType::Bool => listed(ints.map(|value| value != 0), shape),
            other => Err(Error::custom(format_args!("a list of {other} is not implemented"))),
        }
    }

    /// Integers of 16 bits, as i32.
    fn words(&mut self, tensor: &proto::Tensor, element_type: ElementType, shape: &[usize]) -> Result<Array> {
        let value = |bits: u16| match element_type {
            ElementType::I16 => i32::from(bits.cast_signed()),
            _ => i32::from(bits),
        };
        match self.raw(tensor, 2 * count(shape))? {
            Some(bytes) => {
                listed(bytes.as_chunks().0.iter().map(|&pair| value(u16::from_le_bytes(pair))), shape)
            }
            None => listed(tensor.ints.iter().map(|&bits| value(bits as u16)), shape),
        }
    }

    /// Values that share a byte, from its low bits on, with a byte for each.
    fn unpacked(
        &mut self,
        tensor: &proto::Tensor,
        element_type: ElementType,
        shape: &[usize],
    ) -> Result<Array> {
        let (bits, len) = (element_type.bits(), count(shape));
        let packed = self.native(tensor, DType::U8, &[(len * bits).div_ceil(8)])?;
        let packed = packed.dense::<u8>()?;
        let is_signed = matches!(element_type, ElementType::I4 | ElementType::I2);
        let byte = |at: usize| {
            let at_the_top = packed[at * bits / 8] >> (at * bits % 8) << (8 - bits);
            match is_signed {
                true => (at_the_top.cast_signed() >> (8 - bits)).cast_unsigned(),
                false => at_the_top >> (8 - bits),
            }
        };
        listed((0..len).map(byte), shape)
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
        let model = self.model.ok_or_else(|| {
            Error::custom("it has external data, so the model must be opened from its file")
        })?;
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
