//! Matrices of weights that are kept in 16-bit floats, or in blocks of 8-bit values, which is what u8 means here.

use std::sync::Arc;

use rayon::prelude::*;

use super::Node;
use crate::backend::{Array, try_with_capacity};
use crate::ir::{Composite, DType, Dims, Op, blocks};

impl Node {
    /// The shape of the values that it stands for.
    pub fn decoded_shape(&self) -> Dims {
        match (self.dtype(), self.shape()) {
            (DType::U8, [rows @ .., count, _]) => {
                rows.iter().copied().chain([count * blocks::VALUES]).collect()
            }
            (_, shape) => Dims::from_slice(shape),
        }
    }

    /// Those values, as f32.
    pub fn decoded(&self) -> Self {
        if self.dtype() != DType::U8 {
            return self.cast(DType::F32);
        }
        // With no slice, whose start is a run-time argument, which a definition cannot take.
        let last = self.rank() - 1;
        let values = self.unfold(last, 1, blocks::VALUES, 1, 1).reshape(&self.resized(last, blocks::VALUES));
        let positions = self.positions(last);
        let bytes = self.cast(DType::U32);
        let byte = |at: usize| bytes.only_where(&positions.eq(at as f64), 0.0).sum(&[last]);
        let bits = byte(blocks::VALUES + 1).mul(256.0).add(byte(blocks::VALUES));
        let exponent = bits.div(128.0);
        let [mantissa, exponent] =
            [bits.sub(exponent.mul(128.0)), exponent].map(|part| part.cast(DType::F32));
        let power = Self::constant(2.0, &[], DType::F32).pow(exponent.sub(127.0));
        let scale = mantissa.div(128.0).add(1.0).mul(power);
        values.cast(DType::F32).sub(f64::from(blocks::ZERO)).mul(scale).reshape(&self.decoded_shape())
    }

    /// These f32 values, kept as `dtype`. For u8, they are a matrix whose rows are whole blocks.
    pub fn encoded(&self, dtype: DType) -> Self {
        if dtype != DType::U8 {
            return self.cast(dtype);
        }
        let shape = [self.shape()[0], self.shape()[1] / blocks::VALUES, blocks::BYTES];
        let encode = move |inputs: Vec<Array>| {
            let values = inputs[0].dense::<f32>()?;
            let mut encoded = try_with_capacity(values.len() / blocks::VALUES)?;
            values
                .as_chunks()
                .0
                .par_iter()
                .with_min_len(1024)
                .map(blocks::encode)
                .collect_into_vec(&mut encoded);
            Ok(Array::from_vec(encoded.into_flattened(), &shape))
        };
        Self::host(Arc::new(encode), std::slice::from_ref(self), &shape, DType::U8)
    }

    /// `[.., k]` times the matrix that `weights` stands for, or its transpose.
    #[track_caller]
    pub fn times_weights(&self, weights: &Self, transposed: bool) -> Self {
        let cols = weights.decoded_shape()[usize::from(!transposed)];
        let shape = self.resized(self.rank() - 1, cols);
        if self.len() == 0 || cols == 0 {
            return self.times_decoded(weights, transposed);
        }
        Self::new(Op::Composite(Composite::Linear { transposed }), &[self, weights], &shape, DType::F32, None)
    }

    #[track_caller]
    pub(super) fn times_decoded(&self, weights: &Self, transposed: bool) -> Self {
        let matrix = if transposed { weights.decoded().t() } else { weights.decoded() };
        let product = self.as_rows().matmul(&matrix);
        product.reshape(&self.resized(self.rank() - 1, matrix.shape()[1]))
    }
}
