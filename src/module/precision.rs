//! How weight matrices are kept.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Adapter, Slot};
use crate::backend::Codec;
use crate::error::{Error, Result};
use crate::graph::{self, Weights};
use crate::ir::DType;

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
    const ALL: [Self; 4] = [Self::F32, Self::BF16, Self::F16, Self::Q8];

    /// It is named as its encoding is, or its element type.
    pub(crate) fn of(weights: &Weights) -> Self {
        let name = weights
            .encoding
            .map_or_else(|| weights.node.dtype().to_string(), |encoding| encoding.name.to_owned());
        name.parse().expect("weights are kept in one of the precisions")
    }

    pub(super) fn apply_to(self, params: &[(String, Arc<Slot>)]) -> Result<()> {
        let is_base = |path: &str| {
            path.rsplit('.').next() == Some("weight")
                && !Adapter::NAMES.iter().any(|name| path.ends_with(name))
        };
        params.iter().filter(|(path, _)| is_base(path)).try_for_each(|(_, slot)| self.apply(slot))
    }

    fn apply(self, slot: &Slot) -> Result<()> {
        let old = slot.weights();
        let &[_, cols] = &old.shape()[..] else { return Ok(()) };
        let encoding = Codec::named(&self.to_string()).map(|codec| codec.encoding);
        if encoding.is_some_and(|encoding| !cols.is_multiple_of(encoding.values)) {
            return Self::BF16.apply(slot);
        }
        if self == Self::of(&old) {
            return Ok(());
        }
        let new = match (encoding, self) {
            (Some(encoding), _) => Weights::encode(&old.decoded(), encoding).node,
            (None, Self::BF16) => old.decoded().cast(DType::BF16),
            (None, Self::F16) => old.decoded().cast(DType::F16),
            (None, _) => old.decoded(),
        };
        let node = new.kept_once_computed();
        // First values that loading is about to replace are never computed.
        if old.node.is_evaluated() {
            graph::evaluate(&[&node])?;
        }
        slot.set_weights(Weights { node, encoding });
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
        let named = Self::ALL.into_iter().find(|precision| name.eq_ignore_ascii_case(&precision.to_string()));
        named.ok_or_else(|| Error::custom("expected f32, bf16, f16 or q8"))
    }
}
