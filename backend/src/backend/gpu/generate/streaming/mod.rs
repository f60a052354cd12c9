//! Products of a few tokens with a layer's weights, as in decoding. They are bound by reading the weights once, and by the time
//! between one launch and the next.
//!
//! So their weights are requested before the launch ahead has ended, and each takes along all the elementwise work that follows it.
//! `chains` finds that work, `norm` splits a norm between two products, `tiling` shares a product out, and `job` writes it.

mod chains;
mod job;
mod norm;
mod tiling;

pub(super) use chains::Item;
pub(super) use tiling::{MAX_TOKENS, STRIP, Tiling};

use super::quantized::HEADER as QUANTIZED;
use super::source::{Header, TENSOR_CORES};
use super::{Generator, VECTOR_BYTES};
use crate::ir::plan::{Access, Call, Routine};
use crate::ir::{DType, Encoding};

pub(super) const HEADER: Header =
    Header { text: include_str!("../headers/streaming.cuh"), uses: &[&TENSOR_CORES, &QUANTIZED] };

/// The values along the depth that the lanes of a warp take together.
const RUN: usize = 32;

/// How a layer's weights are kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Floats(DType),
    Blocks(Encoding),
}

/// `[tokens, depth] x [depth, cols]`
#[derive(Clone)]
pub(super) struct Product {
    pub input: Access,
    /// `[cols, depth]`, which is how they lie.
    pub weights: Access,
    pub format: Format,
    pub result: Access,
}

impl Product {
    pub fn tokens(&self) -> usize {
        self.input.layout.shape[0]
    }

    pub fn depth(&self) -> usize {
        self.input.layout.shape[1]
    }

    pub fn cols(&self) -> usize {
        self.result.layout.shape[1]
    }
}

impl Generator<'_> {
    /// `None` unless tensor cores may stream the weights of this product, whatever its rows.
    pub(super) fn streamable(&mut self, call: &Call) -> Option<Product> {
        let (Routine::Matmul(encoding) | Routine::RoutedLinear { transposed: true, encoding }) = call.routine
        else {
            return None;
        };
        let (input, weights, result) = (&call.inputs[0], &call.inputs[1], &call.outputs[0]);
        let may_round = self.options.approximates && self.options.abilities.has_tensor_cores();
        let are_matrices =
            [input, weights, result].iter().all(|x| x.layout.rank() == 2 && x.layout.len() > 0);
        if !may_round || !are_matrices || !self.buffers[weights.buffer].is_weights {
            return None;
        }
        let weights = weights.with_layout(weights.layout.permuted(&[1, 0]));
        let format = encoding.map_or(Format::Floats(self.dtype(&weights)), Format::Blocks);
        let suits = input.layout.shape[1].is_multiple_of(RUN)
            && self.dtype(result) == DType::F32
            && result.is_whole(self.buffers[result.buffer].len)
            && weights.layout.is_contiguous()
            && self.comes_in_packs(input, 8)
            && input.layout.strides[1] == 1
            && (encoding.is_some() || self.is_aligned(&weights, [], VECTOR_BYTES));
        suits.then(|| Product { input: input.clone(), weights, format, result: result.clone() })
    }

    /// An expression for the start of the weights, as bytes.
    pub(super) fn weight_bytes(&mut self, product: &Product) -> String {
        let stored = match product.format {
            Format::Floats(_) => product.weights.clone(),
            Format::Blocks(encoding) => product.weights.blocks(encoding),
        };
        format!("(const u8*){}", self.pointer(&stored))
    }
}
