//! FFTs along the last axis. None is scaled, and complex values are pairs of a real and an imaginary part.

use super::Node;
use crate::ir::{Numerical, Op};

impl Node {
    /// In the wide type, which is all that the kernels take.
    #[track_caller]
    pub fn numerical(op: Numerical, inputs: &[&Self]) -> Self {
        let inputs: Vec<Self> = inputs.iter().map(|input| input.widened()).collect();
        Self::new(Op::Numerical(op), &inputs.iter().collect::<Vec<_>>())
    }

    pub fn fft([re, im]: &[Self; 2], inverse: bool) -> [Self; 2] {
        Self::numerical(Numerical::Fft { inverse }, &[re, im]).complex_parts()
    }

    pub fn rfft(&self) -> [Self; 2] {
        Self::numerical(Numerical::Rfft, &[self]).complex_parts()
    }

    pub fn irfft([re, im]: &[Self; 2], len: usize) -> Self {
        Self::numerical(Numerical::Irfft { len }, &[re, im])
    }

    /// The two rows of `[.., 2, n]`, which is what an FFT gives.
    pub fn complex_parts(&self) -> [Self; 2] {
        let axis = self.rank() - 2;
        // The gradient of such a result is joined from those of its parts. Taking them as they were spares a copy.
        let pieces = self.state().inputs.clone();
        let is_joined =
            *self.op() == Op::Concat { axis } && pieces.len() == 2 && pieces[0].shape() == pieces[1].shape();
        [0, 1].map(|part| {
            let row = if is_joined { pieces[part].clone() } else { self.fixed_narrow(axis, part, 1) };
            row.squeeze(&[axis])
        })
    }
}
