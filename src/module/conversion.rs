//! The precision that a file's tensor gets when it is read into a slot.

use std::iter::zip;

use super::{Precision, Slot};
use crate::error::Result;
use crate::graph::Weights;
use crate::io::{Entry, TensorFile};
use crate::ir::{DType, Element, Scalar, with_element};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Conversion {
    /// The slot's own. That rounds, unless the tensor was saved from a layer of that very precision.
    ToModel,
    /// The slot's own if that holds the values, and otherwise f32.
    Lossless,
    /// The file's.
    AsStored,
}

impl Conversion {
    /// For putting back what a file in one of this library's formats holds. Version 1 does not say what was quantized.
    pub fn restoring(file: &TensorFile) -> Self {
        if file.own_version() >= Some(2) { Self::AsStored } else { Self::Lossless }
    }

    /// The weights that `slot` is to get, evaluated and on its device.
    pub fn read(self, entry: &Entry, slot: &Slot) -> Result<Weights> {
        let old = slot.weights();
        let (own, stored) = (Precision::of(&old), Precision::of_entry(entry));
        if self == Self::AsStored && entry.sizes().len() == 2 {
            return read_as(stored, entry, slot);
        }
        let may_round = self == Self::ToModel && saved_from(entry) != Some(own);
        if may_round || own == stored || own == Precision::F32 {
            return read_as(own, entry, slot);
        }
        let exact = read_as(Precision::F32, entry, slot)?;
        let holds_exact = |weights: &Weights| same_bits(&Precision::F32.convert(&weights.decoded()), &exact);
        // Quantizing the values of blocks does not always give those blocks again, so the slot's own are tried first.
        if holds_exact(&old)? {
            return Ok(old);
        }
        let rounded = placed(own.convert(&exact.node), slot)?;
        Ok(if holds_exact(&rounded)? { rounded } else { exact })
    }

    /// Whether `slot` holds what `entry` would become in its precision.
    pub fn gives_the_same(entry: &Entry, slot: &Slot) -> Result<bool> {
        let old = slot.weights();
        Ok(entry.sizes() == &old.shape()[..] && same_bits(&read_as(Precision::of(&old), entry, slot)?, &old)?)
    }

    /// What a restored slot remembers of its layer's precision, so that the next save names it too.
    pub(super) fn widened_from(self, entry: &Entry, new: &Weights) -> Option<Precision> {
        saved_from(entry).filter(|_| self == Self::AsStored && Precision::of(new) == Precision::F32)
    }
}

fn saved_from(entry: &Entry) -> Option<Precision> {
    entry.precision()?.parse().ok()
}

fn read_as(precision: Precision, entry: &Entry, slot: &Slot) -> Result<Weights> {
    if slot.trained_dtype() == DType::F64 {
        return placed(Weights { node: entry.read(DType::F64, false)?, encoding: None }, slot);
    }
    if let Some(encoding) = precision.encoding()
        && let Some(node) = entry.blocks(encoding)?
    {
        return placed(Weights { node, encoding: Some(encoding) }, slot);
    }
    let mut values = entry.read(precision.dtype(), false)?;
    if !values.array()?.layout().is_contiguous() {
        // Flattening lays out by rows what was stored by columns, and rows are what decoding streams.
        values = values.reshape(&[values.len()]).reshape(values.shape());
    }
    placed(precision.convert(&values), slot)
}

fn placed(weights: Weights, slot: &Slot) -> Result<Weights> {
    Ok(Weights { node: slot.placed(&weights.node)?, ..weights })
}

/// For two of one shape.
pub(super) fn same_bits(a: &Weights, b: &Weights) -> Result<bool> {
    if Precision::of(a) != Precision::of(b) {
        return Ok(false);
    }
    let (a, b) = (a.node.array()?, b.node.array()?);
    let is_same = |a: Scalar, b: Scalar| a.to_f64().to_bits() == b.to_f64().to_bits();
    with_element!(a.dtype(), T => {
        let (a, b) = (a.dense::<T>()?, b.dense::<T>()?);
        Ok(zip(&*a, &*b).all(|(a, b)| is_same(a.to_scalar(), b.to_scalar())))
    })
}
