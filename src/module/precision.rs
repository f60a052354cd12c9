//! How weight matrices are kept.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Adapter, Held, Slot};
use crate::backend::Codec;
use crate::error::{Error, Result};
use crate::graph::{self, Weights};
use crate::io::TensorFile;
use crate::ir::DType;

/// How [`Module::set_precision`](super::Module::set_precision) keeps weight matrices. Products are still totalled in f32.
///
/// `Q8_0` to `Q6K` are GGUF's formats, and the fastest: on a CPU, their products round the input to 8 bits, with a scale
/// for each 32 values, and multiply in integers. A matrix whose rows are no whole blocks of 256 is `Q8_0` instead, and if
/// they are none of 32, bf16.
///
/// It reads and prints as `f32`, `bf16`, `f16`, `q8`, `q8_0`, `q4_0`, `q4_k`, `q5_k`, `q6_k` or `stored`.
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
    /// In products of up to four rows, the input is first rounded to 23 bits.
    Q8,
    /// 8.5 bits, in blocks of 32.
    Q8_0,
    /// 4.5 bits, in blocks of 32.
    Q4_0,
    /// 4.5 bits, in blocks of 256.
    Q4K,
    /// 5.5 bits, in blocks of 256.
    Q5K,
    /// 6.6 bits, in blocks of 256.
    Q6K,
    /// For loading a pretrained model: each matrix as its file has it. Anywhere else it changes nothing.
    Stored,
}

impl Precision {
    const NAMES: [(Self, &str); 10] = [
        (Self::F32, "f32"),
        (Self::BF16, "bf16"),
        (Self::F16, "f16"),
        (Self::Q8, "q8"),
        (Self::Q8_0, "q8_0"),
        (Self::Q4_0, "q4_0"),
        (Self::Q4K, "q4_k"),
        (Self::Q5K, "q5_k"),
        (Self::Q6K, "q6_k"),
        (Self::Stored, "stored"),
    ];

    /// It is named as its encoding is, or its element type.
    pub(crate) fn of(weights: &Weights) -> Self {
        let name = weights
            .encoding
            .map_or_else(|| weights.node.dtype().to_string(), |encoding| encoding.name.to_owned());
        name.parse().expect("weights are kept in one of the precisions")
    }

    pub(crate) fn apply_to(self, params: &[(String, Arc<Slot>)]) -> Result<()> {
        params.iter().filter(|(path, _)| is_base(path)).try_for_each(|(_, slot)| self.apply(slot))
    }

    /// Keeps each matrix as `file` has it, where that is one of the precisions.
    pub(crate) fn follow(file: &TensorFile, held: &[Held]) -> Result<()> {
        for Held { paths, slot, .. } in held.iter().filter(|held| is_base(&held.paths[0])) {
            let Some(entry) = paths.iter().find_map(|path| file.entry(path)) else { continue };
            let name = entry.encoding().map(|encoding| encoding.name.to_owned());
            let name = name.or_else(|| entry.dtype().map(|dtype| dtype.to_string()));
            name.and_then(|name| name.parse().ok()).unwrap_or(Self::F32).apply(slot)?;
        }
        Ok(())
    }

    fn apply(self, slot: &Slot) -> Result<()> {
        let old = slot.weights();
        let &[_, cols] = &old.shape()[..] else { return Ok(()) };
        let encoding = Codec::named(&self.to_string()).map(|codec| codec.encoding);
        if encoding.is_some_and(|encoding| !cols.is_multiple_of(encoding.values)) {
            let has_long_blocks = matches!(self, Self::Q4K | Self::Q5K | Self::Q6K);
            return if has_long_blocks { Self::Q8_0 } else { Self::BF16 }.apply(slot);
        }
        if self == Self::of(&old) || self == Self::Stored {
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

fn is_base(path: &str) -> bool {
    path.rsplit('.').next() == Some("weight") && !Adapter::NAMES.iter().any(|name| path.ends_with(name))
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES.iter().find(|(precision, _)| precision == self).expect("each has a name").1)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = Self::NAMES.into_iter().find(|(_, known)| name.eq_ignore_ascii_case(known));
        let (precision, _) = named.ok_or_else(|| {
            Error::custom("expected f32, bf16, f16 or q8; GGUF's q8_0, q4_0, q4_k, q5_k or q6_k; or stored")
        })?;
        Ok(precision)
    }
}
