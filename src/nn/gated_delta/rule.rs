//! The gated delta rule. Each head has a matrix `S` from keys to values, which a token fades, corrects at its key, and reads
//! at its query:
//!
//! ```text
//! S = decay S
//! S = S + k^T strength (v - k S)
//! y = q S
//! ```

use crate::shape::{Dim, Dyn};
use crate::{DynTensor, Result, scan};

/// Within a chunk the work grows with its square, and between chunks it goes step by step.
const CHUNK: usize = 32;

/// Each is `[batch, heads, length, features]`, where the last two have one feature.
pub(super) struct Tokens {
    pub q: DynTensor,
    pub k: DynTensor,
    pub v: DynTensor,
    pub log_decay: DynTensor,
    pub strength: DynTensor,
}

impl Tokens {
    /// The outputs, and the state after the last token. `state` is `[batch, heads, key features, value features]`.
    #[track_caller]
    pub fn apply(&self, state: &DynTensor) -> Result<(DynTensor, DynTensor)> {
        match self.v.size::<-2>().get() {
            0 => Ok((self.v.clone(), state.clone())),
            1 => Ok(self.one_token(state)),
            _ => self.by_chunks(state),
        }
    }

    #[track_caller]
    fn one_token(&self, state: &DynTensor) -> (DynTensor, DynTensor) {
        let Self { q, k, v, log_decay, strength } = self;
        let decay = log_decay.exp();
        let correction = (v - k.matmul(state) * &decay) * strength;
        let state = state * decay + transposed(k) * correction;
        (q.matmul(&state), state)
    }

    /// A token's correction depends linearly on those before it. So the corrections of a chunk solve a triangular system, whose
    /// matrix does not depend on the state, and only a few matmuls for each chunk are left to a loop.
    #[track_caller]
    fn by_chunks(&self, state: &DynTensor) -> Result<(DynTensor, DynTensor)> {
        let len = self.v.size::<-2>().get();
        let size = len.min(CHUNK);
        let (q, k, v) = (in_chunks(&self.q, size)?, in_chunks(&self.k, size)?, in_chunks(&self.v, size)?);
        let strength = in_chunks(&self.strength, size)?;

        // How far the state has faded since the chunk began, and from each token to each later one.
        let log_faded = in_chunks(&self.log_decay, size)?.cumsum::<-2>();
        let log_faded_in_all = log_faded.try_slice(-2, size - 1, 1, 1)?;
        let between = (&log_faded - transposed(&log_faded)).tril(0).exp().tril(0);
        let faded = log_faded.exp();

        let overlaps = k.matmul(&transposed(&k)) * &between * &strength;
        let solver = inverse_of_one_plus(&overlaps.tril(-1), size)?;
        let chunks = [
            solver.matmul(&(v * &strength)),
            solver.matmul(&(&k * &strength * &faded)),
            q.matmul(&transposed(&k)) * between,
            q * faded,
            k * (&log_faded_in_all - log_faded).exp(),
            log_faded_in_all.exp(),
        ];
        let (state, y) = scan(state, &chunks, |state, [values, keys, scores, q, k, decay]| {
            let corrections = values - keys.matmul(state);
            let y = q.matmul(state) + scores.matmul(&corrections);
            (state * decay + transposed(k).matmul(&corrections), y)
        });
        let mut padded = self.v.sizes().to_vec();
        padded[2] = len.next_multiple_of(size);
        Ok((y.try_permute(&[1, 2, 0, 3, 4])?.try_reshape(&padded)?.try_slice(2, 0, len, 1)?, state))
    }
}

#[track_caller]
fn transposed(x: &DynTensor) -> DynTensor {
    x.transpose::<-2, -1>()
}

/// `[chunks, batch, heads, size, features]`. The zeros that fill the last chunk leave the state as it is.
#[track_caller]
fn in_chunks(x: &DynTensor, size: usize) -> Result<DynTensor> {
    let [batch, heads, len, features] = [0, 1, 2, 3].map(|axis| x.sizes()[axis]);
    let chunks = len.div_ceil(size);
    let padded = x.pad_sized::<2, _, _>(Dyn::size(0), Dyn::size(chunks * size - len), 0.0);
    padded.try_reshape(&[batch, heads, chunks, size, features])?.try_permute(&[2, 0, 1, 3, 4])
}

/// `(1 + lower)^-1` for matrices of `size` rows that are zero on and above the diagonal.
///
/// Each round joins the inverses of neighbouring blocks on the diagonal into that of a block twice as large. That is as stable
/// as substitution, and takes only matmuls, which every device has.
#[track_caller]
fn inverse_of_one_plus(lower: &DynTensor, size: usize) -> Result<DynTensor> {
    // The highest bit in which a row's number differs from a column's tells the round that joins them.
    let mask = |bits: std::ops::Range<usize>| {
        let ones = (0..size * size).map(|at| f32::from(bits.contains(&((at / size) ^ (at % size)))));
        DynTensor::on_any_device(ones.collect(), [size, size])
    };
    let mut inverse = mask(0..1)? - lower * mask(1..2)?;
    let mut block = 2;
    while block < size {
        let joining = lower * mask(block..2 * block)?;
        inverse = &inverse - inverse.matmul(&joining).matmul(&inverse);
        block *= 2;
    }
    Ok(inverse)
}
