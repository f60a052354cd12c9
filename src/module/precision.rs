//! How weight matrices are kept.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, MutexGuard, PoisonError};

use super::{Adapter, NamedParam, Slot};
use crate::backend::Codec;
use crate::error::{Error, Result};
use crate::graph::{self, Node, Weights};
use crate::io::{Entry, TensorFile, first_out_of_range};
use crate::ir::{DType, Encoding};

/// How [`Module::set_precision`](super::Module::set_precision) keeps weight matrices. Products are still totalled in f32.
///
/// `Q8_0` to `MXFP4` are GGUF's formats, and the fastest: on a CPU, their products round the input to 8 bits, with a scale
/// for each 32 values, and multiply in integers. A matrix whose rows are no whole blocks of 256 is `Q8_0` instead, and if
/// they are none of 32, bf16.
///
/// It reads and prints as `f32`, `bf16`, `f16`, `q8` or `stored`, or by GGUF's name, such as `q4_0`, `q4_k` or `iq4_xs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "quantization")]
pub enum Precision {
    /// 4 bytes a weight. Only these can be trained.
    #[default]
    F32,
    /// 2 bytes, with the range of f32.
    BF16,
    /// 2 bytes, with 3 more bits of precision, up to 65504.
    F16,
    /// 8.5 bits: a byte for each, and a scale for each 32 along a row. A matrix whose rows do not divide is bf16.
    /// In products of up to four rows, the input is first rounded to 23 bits. Its scales have the range of f32, where those of
    /// `Q8_0` are f16.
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
    /// 5 bits, in blocks of 32.
    Q4_1,
    /// 5.5 bits, in blocks of 32.
    Q5_0,
    /// 6 bits, in blocks of 32.
    Q5_1,
    /// 2.6 bits, in blocks of 256.
    Q2K,
    /// 3.4 bits, in blocks of 256.
    Q3K,
    /// 4.5 bits, in blocks of 32, with levels that lie closer together around 0.
    IQ4NL,
    /// 4.25 bits, in blocks of 256, with the same levels.
    IQ4XS,
    /// 4.25 bits: floats of 4 bits, and a power of two for each 32.
    MXFP4,
    /// For loading a pretrained model: each matrix as its file has it. Anywhere else it changes nothing.
    Stored,
}

impl Precision {
    const NAMES: [(Self, &str); 18] = [
        (Self::F32, "f32"),
        (Self::BF16, "bf16"),
        (Self::F16, "f16"),
        (Self::Q8, "q8"),
        (Self::Q8_0, "q8_0"),
        (Self::Q4_0, "q4_0"),
        (Self::Q4K, "q4_k"),
        (Self::Q5K, "q5_k"),
        (Self::Q6K, "q6_k"),
        (Self::Q4_1, "q4_1"),
        (Self::Q5_0, "q5_0"),
        (Self::Q5_1, "q5_1"),
        (Self::Q2K, "q2_k"),
        (Self::Q3K, "q3_k"),
        (Self::IQ4NL, "iq4_nl"),
        (Self::IQ4XS, "iq4_xs"),
        (Self::MXFP4, "mxfp4"),
        (Self::Stored, "stored"),
    ];

    /// It is named as its encoding is, or its element type. Weights in f64 count as f32: neither has been narrowed.
    pub(crate) fn of(weights: &Weights) -> Self {
        let name = match weights.encoding {
            Some(encoding) => encoding.name.to_owned(),
            None if weights.node.dtype() == DType::F64 => return Self::F32,
            None => weights.node.dtype().to_string(),
        };
        name.parse().expect("weights are kept in one of the precisions")
    }

    /// That in which a file has a matrix, or f32 if that is none of them.
    pub(super) fn of_entry(entry: &Entry) -> Self {
        let name = entry.encoding().map(|encoding| encoding.name.to_owned());
        let name = name.or_else(|| entry.dtype().map(|dtype| dtype.to_string()));
        name.and_then(|name| name.parse().ok()).unwrap_or(Self::F32)
    }

    pub(super) fn encoding(self) -> Option<Encoding> {
        Codec::named(&self.to_string()).map(|codec| codec.encoding)
    }

    /// That of the values, before any encoding.
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::BF16 => DType::BF16,
            Self::F16 => DType::F16,
            _ => DType::F32,
        }
    }

    /// `values` in this precision. If it has blocks, they are f32, and their rows are whole blocks.
    pub(super) fn convert(self, values: &Node) -> Weights {
        match self.encoding() {
            Some(encoding) => Weights::encode(values, encoding),
            None => Weights { node: values.cast(self.dtype()), encoding: None },
        }
    }

    pub(crate) fn apply_to(self, params: &[(String, Arc<Slot>)]) -> Result<()> {
        if self == Self::Stored {
            return Ok(());
        }
        for (path, slot) in params.iter().filter(|(path, _)| is_weight_matrix(path)) {
            let rule = slot.precision_notes().rule;
            rule.map_or(self, |rule| rule(self)).apply(path, slot)?;
        }
        Ok(())
    }

    /// Keeps each matrix as `file` has it, where that is one of the precisions.
    pub(crate) fn follow(file: &TensorFile, named: &[NamedParam]) -> Result<()> {
        for NamedParam { paths, slot, .. } in named.iter().filter(|named| is_weight_matrix(&named.paths[0])) {
            if let Some(entry) = paths.iter().find_map(|path| file.entry(path)) {
                Self::of_entry(entry).apply(&paths[0], slot)?;
            }
        }
        Ok(())
    }

    fn apply(self, path: &str, slot: &Slot) -> Result<()> {
        let old = slot.weights();
        let (&[_, cols], DType::F32) = (&old.shape()[..], slot.trained_dtype()) else { return Ok(()) };
        if let Some(encoding) = self.encoding().filter(|encoding| !cols.is_multiple_of(encoding.values)) {
            let has_long_blocks = encoding.values > 32;
            return if has_long_blocks { Self::Q8_0 } else { Self::BF16 }.apply(path, slot);
        }
        if self == Self::of(&old) || self == Self::Stored {
            return Ok(());
        }
        let values = old.decoded();
        // First values that loading is about to replace are never computed. They are on no device yet.
        let has_values = old.node.is_evaluated() || old.node.device().is_some();
        if self == Self::F16
            && has_values
            && let Some(value) = first_out_of_range(&values.array()?, DType::F16)
        {
            return Err(Error::unsupported(format!(
                "`{path}` holds {value}, which does not fit f16; take bf16"
            )));
        }
        let Weights { node, encoding } = self.convert(&values);
        let node = node.kept_once_computed();
        if has_values {
            graph::evaluate(&[&node])?;
        }
        slot.keeping_base(|| slot.set_weights(Weights { node, encoding }));
        slot.precision_notes().widened_from = None;
        Ok(())
    }
}

/// What a slot knows of its precision, apart from how its weights are kept now.
#[derive(Clone, Copy, Default)]
pub(crate) struct PrecisionNotes {
    /// See `Module::set_precision_rule`.
    pub rule: Option<fn(Precision) -> Precision>,
    /// The precision that it had until it was given values which only f32 holds.
    pub widened_from: Option<Precision>,
}

impl Slot {
    pub(crate) fn precision_notes(&self) -> MutexGuard<'_, PrecisionNotes> {
        self.precision_notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes weights that have been [placed](Self::placed), in whatever precision they have.
    pub(crate) fn replace(&self, new: Weights) {
        let (from, to) = (Precision::of(&self.weights()), Precision::of(&new));
        if from == to {
            *self.lock() = new.node;
            return;
        }
        self.set_weights(new);
        self.precision_notes().widened_from = (to == Precision::F32).then_some(from);
        if to == Precision::F32 {
            // Its precision kept it frozen until now.
            self.set_frozen(true);
        }
    }
}

fn is_weight_matrix(path: &str) -> bool {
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
            Error::unsupported(
                "expected f32, bf16, f16 or q8; GGUF's q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, \
                 iq4_nl, iq4_xs or mxfp4; or stored",
            )
        })?;
        Ok(precision)
    }
}
