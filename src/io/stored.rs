//! Element types as files have them, and whether a file holds the bytes that its header claims.

use super::Parsed;
use super::limits::check_axes;
use crate::ir::{DType, Encoding};

/// An element type as files have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    As(DType),
    I8,
    I16,
    U16,
    Encoded(Encoding),
    /// One that no tensor can hold. The file's other tensors can still be read.
    Other(String),
}

impl Stored {
    /// By the third byte of an IDX file.
    pub fn of_idx(code: u8) -> Option<Self> {
        Some(match code {
            0x08 => Self::As(DType::U8),
            0x09 => Self::I8,
            0x0b => Self::I16,
            0x0c => Self::As(DType::I32),
            0x0d => Self::As(DType::F32),
            0x0e => Self::As(DType::F64),
            _ => return None,
        })
    }

    /// The bytes of a tensor of this type. Those of another type are never read, and count as none.
    pub fn bytes(&self, shape: &[usize]) -> Parsed<usize> {
        check_axes(shape.len())?;
        let size = match self {
            Self::As(dtype) => dtype.size(),
            Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            &Self::Encoded(Encoding { name, values, bytes }) => {
                if shape.last().is_none_or(|cols| !cols.is_multiple_of(values)) {
                    return Err(format!(
                        "the rows of {shape:?} are no whole blocks of {name}, which have {values} values"
                    ));
                }
                return Ok(Self::As(DType::F32).bytes(shape)? / size_of::<f32>() / values * bytes);
            }
            Self::Other(_) => 0,
        };
        // The other axes of an empty tensor still make its strides.
        let largest = shape.iter().try_fold(size, |bytes, &axis| bytes.checked_mul(axis.max(1)));
        match largest.filter(|&bytes| isize::try_from(bytes).is_ok()) {
            None => Err(format!("its header claims a tensor of shape {shape:?}, which no file can hold")),
            Some(_) if shape.contains(&0) => Ok(0),
            Some(bytes) => Ok(bytes),
        }
    }
}

/// Fails unless the file holds just the bytes of data that its header claims.
pub(super) fn check_length(claimed: usize, held: usize) -> Parsed<()> {
    match held.cmp(&claimed) {
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Less => {
            Err(format!("it is truncated: its header claims {claimed} bytes of data, but it holds {held}"))
        }
        std::cmp::Ordering::Greater => Err(format!(
            "it is damaged: it holds more than the {claimed} bytes of data that its header claims"
        )),
    }
}

/// Fails if `packed` deflated bytes cannot unpack to `claimed`.
pub(super) fn check_deflated_length(claimed: usize, packed: usize) -> Parsed<()> {
    /// A match of 258 bytes takes at least two bits.
    const BEST_RATIO: usize = 1032;
    if claimed / BEST_RATIO > packed {
        return Err(format!(
            "it is truncated: its header claims {claimed} bytes of data, but it holds only {packed} compressed ones"
        ));
    }
    Ok(())
}
