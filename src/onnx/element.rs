//! ONNX's element types. Those that tensors lack are held in a wider one, whose values then all fit the narrow type.

use std::fmt;
use std::panic::Location;

use super::call::fail;
use super::minifloat::{self, Minifloat, Rounding};
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Scalar};

/// The element type of a value in an ONNX file.
///
/// Tensors lack all but the [`Native`](Self::Native) ones, so they hold the other integers as `i32`, and the other floats
/// as `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after ONNX's type")]
pub enum ElementType {
    Native(DType),
    I16,
    U16,
    I8,
    I4,
    U4,
    I2,
    U2,
    F8E4M3Fn,
    F8E4M3Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0,
    F4E2M1,
}

/// By their numbers in a file.
const TYPES: [(&str, Option<ElementType>); 29] = [
    ("UNDEFINED", None),
    ("FLOAT", Some(ElementType::Native(DType::F32))),
    ("UINT8", Some(ElementType::U8)),
    ("INT8", Some(ElementType::I8)),
    ("UINT16", Some(ElementType::U16)),
    ("INT16", Some(ElementType::I16)),
    ("INT32", Some(ElementType::Native(DType::I32))),
    ("INT64", Some(ElementType::Native(DType::I64))),
    ("STRING", None),
    ("BOOL", Some(ElementType::Native(DType::Bool))),
    ("FLOAT16", Some(ElementType::Native(DType::F16))),
    ("DOUBLE", Some(ElementType::Native(DType::F64))),
    ("UINT32", Some(ElementType::Native(DType::U32))),
    ("UINT64", Some(ElementType::Native(DType::U64))),
    ("COMPLEX64", None),
    ("COMPLEX128", None),
    ("BFLOAT16", Some(ElementType::Native(DType::BF16))),
    ("FLOAT8E4M3FN", Some(ElementType::F8E4M3Fn)),
    ("FLOAT8E4M3FNUZ", Some(ElementType::F8E4M3Fnuz)),
    ("FLOAT8E5M2", Some(ElementType::F8E5M2)),
    ("FLOAT8E5M2FNUZ", Some(ElementType::F8E5M2Fnuz)),
    ("UINT4", Some(ElementType::U4)),
    ("INT4", Some(ElementType::I4)),
    ("FLOAT4E2M1", Some(ElementType::F4E2M1)),
    ("FLOAT8E8M0", Some(ElementType::F8E8M0)),
    ("UINT2", Some(ElementType::U2)),
    ("INT2", Some(ElementType::I2)),
    ("FLOAT6E2M3", None),
    ("FLOAT6E3M2", None),
];

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        Self::Native(dtype)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native(dtype) => dtype.fmt(f),
            narrow => f.write_str(&format!("{narrow:?}").to_lowercase()),
        }
    }
}

impl ElementType {
    pub(super) const U8: Self = Self::Native(DType::U8);

    /// The one that has this number in a file.
    pub(super) fn of(number: i64) -> Result<Self> {
        match usize::try_from(number).ok().and_then(|number| TYPES.get(number)) {
            Some((_, Some(known))) => Ok(*known),
            Some((name, None)) => fail(format_args!("the element type {name} is not implemented")),
            None => fail(format_args!("the element type {number} is not implemented")),
        }
    }

    /// The same for an operator that gives only the types of tensors.
    pub(super) fn native(number: i64) -> Result<DType> {
        match Self::of(number)? {
            Self::Native(dtype) => Ok(dtype),
            narrow => fail(format_args!("it is not implemented for {narrow}")),
        }
    }

    /// That of the tensors that hold it.
    pub fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::I16 | Self::U16 | Self::I8 | Self::I4 | Self::U4 | Self::I2 | Self::U2 => DType::I32,
            _ => DType::F32,
        }
    }

    pub(super) fn is_native(self) -> bool {
        matches!(self, Self::Native(_))
    }

    /// What one value takes in a file.
    pub(super) fn bits(self) -> usize {
        match self {
            Self::Native(dtype) => 8 * dtype.size(),
            Self::I16 | Self::U16 => 16,
            Self::I4 | Self::U4 | Self::F4E2M1 => 4,
            Self::I2 | Self::U2 => 2,
            _ => 8,
        }
    }

    /// The lowest and the highest finite value.
    pub(super) fn range(self) -> (f64, f64) {
        let count = 2f64.powi(self.bits() as i32);
        match (self, self.minifloat()) {
            (Self::Native(dtype), _) => dtype.range(),
            (_, Some(format)) => (-format.highest, format.highest),
            (Self::F8E8M0, _) => minifloat::POWERS,
            (Self::I16 | Self::I8 | Self::I4 | Self::I2, _) => (-count / 2.0, count / 2.0 - 1.0),
            _ => (0.0, count - 1.0),
        }
    }

    fn minifloat(self) -> Option<Minifloat> {
        Some(match self {
            Self::F8E4M3Fn => Minifloat::E4M3FN,
            Self::F8E4M3Fnuz => Minifloat::E4M3FNUZ,
            Self::F8E5M2 => Minifloat::E5M2,
            Self::F8E5M2Fnuz => Minifloat::E5M2FNUZ,
            Self::F4E2M1 => Minifloat::E2M1,
            _ => return None,
        })
    }

    /// `x` as `Cast` converts it. An integer keeps its low bits, and a float of 8 bits that is out of range becomes the
    /// nearest finite one if it `saturates`.
    pub(super) fn convert(self, x: &Node, saturates: bool) -> Node {
        match (self, self.minifloat()) {
            (Self::Native(dtype), _) => x.cast(dtype),
            (_, Some(format)) => format.round(x, saturates),
            (Self::F8E8M0, _) => minifloat::power_of_two(x, Rounding::Up, saturates),
            _ if x.dtype().is_float() && self.bits() < 8 => {
                // ONNX leaves open what a float that is out of range becomes. Its reference gives 0.
                let (whole, (low, high)) = (x.cast(DType::I32), self.range());
                whole.except_where(&whole.lt(low).max(whole.gt(high)), 0.0)
            }
            _ => {
                let (low, high) = self.range();
                let above_lowest = x.cast(DType::I32).sub(low).cast(DType::U32);
                above_lowest.rem(high - low + 1.0).cast(DType::I32).add(low)
            }
        }
    }

    /// For a narrow type of up to 8 bits: the value that a byte stands for. An integer's byte is in two's complement.
    pub(super) fn value_of(self, byte: u8) -> Scalar {
        match (self, self.minifloat()) {
            (_, Some(format)) => Scalar::Float(format.value_of(byte)),
            (Self::F8E8M0, _) => Scalar::Float(minifloat::power_of(byte)),
            _ => Scalar::Int(byte.cast_signed().into()),
        }
    }

    /// The same for a node of bytes.
    pub(super) fn values_of(self, bytes: &Node) -> Node {
        if self.dtype().is_float() {
            let table: Vec<f32> = (0..=u8::MAX).map(|byte| self.value_of(byte).to_f64() as f32).collect();
            let table = Node::from_array(Array::from_vec(table, &[256]), None);
            return table.gather_rows(&bytes.cast(DType::U32), Location::caller());
        }
        let unsigned = bytes.cast(DType::I32);
        unsigned.except_where(&unsigned.gt(127.0), unsigned.sub(256.0))
    }
}
