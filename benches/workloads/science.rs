//! An FFT and a Cholesky factorization, each with its gradient for a given gradient of the result.

use shapewise::prelude::*;

use crate::{Run, Setup};

dim!(N);

const SIGNALS: usize = 64;

/// `fft_N`, or with the feature `linalg`, `cholesky_N`.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let (kind, size) = name.rsplit_once('_')?;
    let size = N::size(size.parse().ok()?);
    Some(match kind {
        "fft" => fft(size, setup.device),
        #[cfg(feature = "linalg")]
        "cholesky" => cholesky(size, setup.device),
        _ => return None,
    })
}

fn fft(len: Size<N>, device: Device) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let mut part =
        || Tensor::<shape![{ SIGNALS }, N]>::normal_sized(sizes![{ SIGNALS }, len], rng).to_device(device);
    let (x, dy) = (Complex::new(part()?, part()?), Complex::new(part()?, part()?));
    Ok(Box::new(move || {
        let dx = grad(&x, |x| {
            let y = x.fft::<-1>();
            (y.re * &dy.re + y.im * &dy.im).sum_all()
        });
        eval((x.fft::<-1>(), dx))
    }))
}

#[cfg(feature = "linalg")]
fn cholesky(side: Size<N>, device: Device) -> Result<Run> {
    let rng = &mut Rng::new(0);
    let [x, dy] = [(); 2].map(|()| Tensor::<_>::normal_sized(sizes![side, side], rng));
    let a = x.matmul(&x.t()) / side.get() as f32 + Tensor::eye_sized(x.sizes());
    let (a, dy) = (a.to_device(device)?, dy.to_device(device)?);
    Ok(Box::new(move || eval((a.cholesky(), grad(&a, |a| (a.cholesky() * &dy).sum_all())))))
}
