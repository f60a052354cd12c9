//! How weight matrices are kept.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Adapter, Slot};
use crate::error::{Error, Result};
use crate::graph;
use crate::ir::{DType, blocks};

/// How [`Module::set_precision`](super::Module::set_precision) keeps weight matrices. Products are still totalled in
/// f32; in those of `Q8` with up to four rows, the input is first rounded to 23 bits. It reads and prints as `f32`, `bf16`, `f16` or `q8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 4 bytes a weight. Only these can be trained.
    #[default]
    F32,
    /// 2 bytes, with the range of f32.
    BF16,
    /// 2 bytes, with 3 more bits of precision, up to 65504.
    F16,
    /// 8.5 bits: a byte for each, and a scale for each 32 along a row. A matrix whose rows do not divide is bf16.
    Q8,
}

impl Precision {
    const ALL: [(Self, DType); 4] =
        [(Self::F32, DType::F32), (Self::BF16, DType::BF16), (Self::F16, DType::F16), (Self::Q8, DType::U8)];

    pub(crate) fn of(dtype: DType) -> Self {
        Self::ALL.into_iter().find(|&(_, own)| own == dtype).map_or(Self::F32, |(precision, _)| precision)
    }

    pub(super) fn apply_to(self, params: &[(String, Arc<Slot>)]) -> Result<()> {
        let is_base = |path: &str| {
            path.rsplit('.').next() == Some("weight")
                && !Adapter::NAMES.iter().any(|name| path.ends_with(name))
        };
        params.iter().filter(|(path, _)| is_base(path)).try_for_each(|(_, slot)| self.apply(slot))
    }

    fn apply(self, slot: &Slot) -> Result<()> {
        let old = slot.node();
        let shape = slot.shape();
        let dtype = match (self, &shape[..]) {
            (Self::Q8, [_, cols]) if !cols.is_multiple_of(blocks::VALUES) => DType::BF16,
            (_, [_, _]) => {
                Self::ALL.into_iter().find(|&(own, _)| own == self).map_or(DType::F32, |(_, dtype)| dtype)
            }
            _ => return Ok(()),
        };
        if dtype != old.dtype() {
            let new = old.decoded().encoded(dtype).kept_once_computed();
            // First values that loading is about to replace are never computed.
            if old.is_evaluated() {
                graph::evaluate(&[&new])?;
            }
            *slot.lock() = new;
        }
        Ok(())
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named =
            Self::ALL.into_iter().find(|(precision, _)| name.eq_ignore_ascii_case(&precision.to_string()));
        named.map(|(precision, _)| precision).ok_or_else(|| Error::custom("expected f32, bf16, f16 or q8"))
    }
}
