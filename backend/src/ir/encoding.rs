//! Quantized weights, as the IR knows them. `backend::encoding` has the table of their codecs.

/// A format that keeps each `values` neighbours along a row in a block of `bytes`.
///
/// A matrix `[rows, cols]` in it is a tensor of u8 `[rows, cols / values, bytes]`. The ops that read one name its encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub name: &'static str,
    pub values: usize,
    pub bytes: usize,
}

impl Encoding {
    /// The shape of the values that blocks of `shape` stand for.
    pub fn decoded_shape(self, shape: &[usize]) -> Option<super::Dims> {
        let (rows, &[blocks, bytes]) = shape.split_last_chunk()?;
        (bytes == self.bytes).then(|| rows.iter().copied().chain([blocks * self.values]).collect())
    }
}
