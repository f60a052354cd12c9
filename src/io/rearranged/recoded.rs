//! Tensors whose blocks are made when they are read: from the parts that a file keeps apart, or from floats.

use std::sync::Arc;

use super::bytes_of;
use crate::backend::{Bytes, Codec};
use crate::error::Result;
use crate::graph::Weights;
use crate::io::Entry;
use crate::io::entry::Data;
use crate::io::stored::Stored;
use crate::ir::{DType, Encoding};
use crate::memory::try_with_capacity;

/// Of the 32 values of a block of MXFP4.
const PACKED_BYTES: usize = 16;

fn encoding(name: &str) -> Encoding {
    Codec::named(name).expect("the backend has this format").encoding
}

impl Entry {
    /// MXFP4 from this tensor of bytes, `[.., blocks, 16]`, and the exponents `[.., blocks]`, as gpt-oss is published.
    pub(crate) fn with_mxfp4_scales(&self, scales: &Self) -> Result<Self> {
        let are_bytes =
            [self, scales].iter().all(|it| it.stored == Stored::As(DType::U8) && !it.is_column_major);
        let fit = self.shape.split_last() == Some((&PACKED_BYTES, &scales.shape));
        let Some((blocks, rows)) = scales.shape.split_last().filter(|_| are_bytes && fit) else {
            return Err(self.error(format_args!("must have 16 bytes of MXFP4 for each byte of `{scales}`")));
        };
        let mxfp4 = encoding("mxfp4");
        let shape = [rows, &[blocks.saturating_mul(mxfp4.values)]].concat();
        let (packed, scales) = (self.clone(), scales.clone());
        let join = move || {
            let (packed, scales) = (packed.bytes()?, scales.bytes()?);
            let mut all = try_with_capacity(scales.len() * mxfp4.bytes)?;
            for (pairs, &scale) in packed.as_chunks::<PACKED_BYTES>().0.iter().zip(scales.iter()) {
                // Here a byte holds two neighbours. In a block it holds a value and the one 16 further on.
                let mut block = [scale; 1 + PACKED_BYTES];
                let (first, second) = pairs.split_at(PACKED_BYTES / 2);
                for (at, (low, high)) in first.iter().zip(second).enumerate() {
                    block[1 + 2 * at] = (low & 0x0f) | (high << 4);
                    block[2 + 2 * at] = (low >> 4) | (high & 0xf0);
                }
                all.extend_from_slice(&block);
            }
            packed.release();
            Ok(Bytes::new(all))
        };
        Ok(Self { shape, stored: Stored::Encoded(mxfp4), data: Data::Made(Arc::new(join)), ..self.clone() })
    }

    /// A matrix whose rows are whole blocks of 32, rounded to Q8_0.
    pub(crate) fn in_q8_0(&self) -> Self {
        let (old, q8_0) = (self.clone(), encoding("q8_0"));
        let encode = move || bytes_of(&Weights::encode(&old.read(DType::F32, true)?, q8_0).node.array()?);
        Self { stored: Stored::Encoded(q8_0), data: Data::Made(Arc::new(encode)), ..self.clone() }
    }
}
