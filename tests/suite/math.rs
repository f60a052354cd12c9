//! The worst errors of the vector functions, in units in the last place, against the C library's f64 functions.

use shapewise::prelude::*;

use crate::common::*;

type Function = (&'static str, fn(&DynTensor) -> DynTensor, fn(f64) -> f64, f64);

/// With the bounds that `docs/performance.md` gives.
const FUNCTIONS: [Function; 8] = [
    ("exp", Tensor::exp, f64::exp, 1.5),
    ("log", Tensor::log, f64::ln, 1.5),
    ("log1p", Tensor::log1p, f64::ln_1p, 2.0),
    ("tanh", Tensor::tanh, f64::tanh, 3.0),
    ("erf", Tensor::erf, libm::erf, 1.5),
    ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 3.0),
    ("sin", Tensor::sin, f64::sin, 1.0),
    ("cos", Tensor::cos, f64::cos, 1.0),
];

fn ulps(got: f32, exact: f64) -> f64 {
    let rounded = (exact as f32).abs();
    match rounded.is_finite() {
        true => (f64::from(got) - exact).abs() / f64::from(rounded.next_up() - rounded),
        false if got == exact as f32 || (got.is_nan() && exact.is_nan()) => 0.0,
        false => f64::INFINITY,
    }
}

/// Tries every `step`-th f32, and the special ones.
fn assert_bounds(step: usize) {
    let special = [
        0.0,
        -0.0,
        1.0,
        -1.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
        f32::MAX,
        f32::MIN,
        f32::MIN_POSITIVE,
        1e-45,
        88.72,
        88.73,
    ];
    for (name, function, exact, bound) in FUNCTIONS {
        let mut inputs =
            special.into_iter().chain((0..=u32::MAX).step_by(step).map(f32::from_bits)).peekable();
        let mut worst = vec![0.0f64; cpus().len()];
        while inputs.peek().is_some() {
            let some: Vec<f32> = inputs.by_ref().take(1 << 20).collect();
            let expected: Vec<f64> = some.iter().map(|&x| exact(x.into())).collect();
            for (device, worst) in cpus().into_iter().zip(&mut worst) {
                for ((got, &exact), x) in function(&on(device, &vector(&some)))
                    .to_vec()
                    .unwrap()
                    .into_iter()
                    .zip(&expected)
                    .zip(&some)
                {
                    let is_flushed = matches!(name, "exp" | "sigmoid") && exact < 1.7e-38 && got < 1.7e-38;
                    let error = if is_flushed { 0.0 } else { ulps(got, exact) };
                    assert!(
                        error <= bound,
                        "{name}({x:e}) is {got:e} on {device}, {error:.2} ULP from {exact:e}"
                    );
                    *worst = worst.max(error);
                }
            }
        }
        println!("{name}: {worst:.2?} ULP on {:?}", cpus());
    }
}

#[test]
fn errors_stay_within_their_bounds() {
    assert_bounds(30_011);
}

#[test]
#[ignore = "takes minutes; it measures the figures in docs/performance.md"]
fn errors_stay_within_their_bounds_on_a_fine_grid() {
    assert_bounds(61);
}
