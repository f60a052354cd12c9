//! FFTs and factorizations, which a GPU sends through the host between its own kernels.

use shapewise::prelude::*;

use crate::check::{Check, Output, normal, with_gradients};

pub fn all() -> Vec<Check> {
    vec![
        Check::new("fft", fft),
        #[cfg(feature = "linalg")]
        Check::new("linalg", linalg),
    ]
}

fn fft(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[3, 14, 5], 0, device)?, normal(&[4, 5], 1, device)?];
    Output::all(&with_gradients(inputs, |[x, filter]| {
        let modes = x.rfft::<1>().narrow::<1, Const<4>>(1) * filter;
        modes.fft::<2>().irfft::<1, Const<9>>()
    }))
}

#[cfg(feature = "linalg")]
fn linalg(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[2, 6, 6], 0, device)?, normal(&[6, 3], 1, device)?];
    Output::all(&with_gradients(inputs, |[x, b]| {
        let a = x.matmul(&x.t()) / 6.0 + DynTensor::eye_sized(Sizes::any([6, 6]));
        let solutions = a.cholesky().cholesky_solve(b) + a.solve(&b.qr().0);
        solutions * b.svd().1 + a.eigh().0.unsqueeze::<2>() + a.logdet().sum_all()
    }))
}
