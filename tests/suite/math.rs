//! The worst errors of the vector functions, in units in the last place, against the C library's f64 functions.

use shapewise::prelude::*;

use crate::common::*;

type Function = (&'static str, fn(&DynTensor) -> DynTensor, fn(f64) -> f64, f64);

/// With the bounds that `docs/performance.md` gives.
const FUNCTIONS: [Function; 17] = [
    ("exp", Tensor::exp, f64::exp, 1.5),
    ("log", Tensor::log, f64::ln, 1.5),
    ("log1p", Tensor::log1p, f64::ln_1p, 2.0),
    ("tanh", Tensor::tanh, f64::tanh, 3.0),
    ("erf", Tensor::erf, libm::erf, 1.5),
    ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 3.0),
    ("sin", Tensor::sin, f64::sin, 1.0),
    ("cos", Tensor::cos, f64::cos, 1.0),
    ("tan", Tensor::tan, f64::tan, 3.0),
    ("asin", Tensor::asin, f64::asin, 5.0),
    ("acos", Tensor::acos, f64::acos, 5.0),
    ("atan", Tensor::atan, f64::atan, 1.0),
    ("sinh", Tensor::sinh, f64::sinh, 6.0),
    ("cosh", Tensor::cosh, f64::cosh, 5.0),
    ("asinh", Tensor::asinh, libm::asinh, 4.0),
    ("acosh", Tensor::acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, 4.0),
    ("atanh", Tensor::atanh, libm::atanh, 4.0),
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

#[test]
fn slopes_are_right_at_zero_at_the_ends_and_where_a_formula_changes() {
    type Slope = (&'static str, fn(&DynTensor) -> DynTensor, fn(f64) -> f64, &'static [f32]);
    let cases: [Slope; 8] = [
        ("asin", Tensor::asin, |x| 1.0 / (1.0 - x * x).sqrt(), &[-1.0, 0.0, 0.999, 1.0]),
        ("acos", Tensor::acos, |x| -1.0 / (1.0 - x * x).sqrt(), &[-1.0, 0.0, 0.999, 1.0]),
        ("atan", Tensor::atan, |x| 1.0 / (1.0 + x * x), &[0.0, -3.0, 1e15, f32::INFINITY]),
        ("sinh", Tensor::sinh, f64::cosh, &[0.0, 0.999, 1.0, -88.0, 1000.0]),
        ("cosh", Tensor::cosh, f64::sinh, &[0.0, 1.0, -88.0, 1000.0]),
        ("asinh", Tensor::asinh, |x| 1.0 / x.hypot(1.0), &[0.0, -0.0, -2.0, 9e8, 2e9, -1e30]),
        ("acosh", Tensor::acosh, |x| 1.0 / (x * x - 1.0).sqrt(), &[1.0, 1.001, 9e8, 2e9, 1e30]),
        ("atanh", Tensor::atanh, |x| 1.0 / (1.0 - x * x), &[-1.0, 0.0, 0.5, 1.0]),
    ];
    for (name, function, slope, at) in cases {
        let expected: Vec<f64> = at.iter().map(|&x| slope(x.into())).collect();
        assert_near(name, &values(&grad(&vector(at), |x| function(x).sum_all())), &expected, 0.0, 1e-5);
    }
}

#[test]
fn sums_of_powers_neither_overflow_nor_lose_infinities() -> Result<()> {
    use std::f64::consts::LN_2;
    const INF: f32 = f32::INFINITY;
    let a = vector(&[200.0, -INF, -INF, INF, INF, INF, 0.0]);
    let b = vector(&[200.0, 3.0, -INF, INF, -INF, f32::NAN, -50.0]);
    let expected = [200.0 + LN_2, 3.0, (-INF).into(), INF.into(), INF.into(), f64::NAN, (-50f64).exp()];
    assert_near("logaddexp", &values(&a.logaddexp(&b)), &expected, 0.0, 1e-6);
    assert_eq!(b.is_infinite().to_vec()?, [false, false, true, true, true, false, false]);

    let masked = vector(&[-INF, -INF, 500.0, 500.0]);
    let expected = [(-INF).into(), (-INF).into(), 500.0, 500.0 + LN_2];
    assert_near("logcumsumexp", &values(&masked.logcumsumexp::<0>()), &expected, 0.0, 1e-6);
    assert_values(&grad(&masked, |x| x.logcumsumexp::<0>().at::<0>(3).sum_all()), &[0.0, 0.0, 0.5, 0.5]);
    Ok(())
}

#[test]
fn ops_on_bits_are_those_of_rust_for_every_type() -> Result<()> {
    macro_rules! check {
        ($($type:ty)*) => {$({
            let rng = &mut Rng::new(0);
            let width = <$type>::BITS as $type;
            let mut numbers = vec![0, 1, 5, width - 1, width, width + 1, !0, <$type>::MIN, <$type>::MAX];
            numbers.extend((0..8).map(|_| rng.next_u64() as $type));
            let table = |op: fn($type, $type) -> $type| -> Vec<$type> {
                numbers.iter().flat_map(|&a| numbers.iter().map(move |&b| op(a, b))).collect()
            };
            let left = |a: $type, b| u32::try_from(i128::from(b)).ok().and_then(|b| a.checked_shl(b)).unwrap_or(0);
            let right = |a: $type, b| (i128::from(a) >> u32::try_from(i128::from(b)).unwrap_or(64).min(64)) as $type;
            for device in devices() {
                let b = on(device, &vector(&numbers));
                let a = b.unsqueeze::<1>();
                assert_eq!((&a & &b).to_vec()?, table(|a, b| a & b), "{device}");
                assert_eq!((&a | &b).to_vec()?, table(|a, b| a | b), "{device}");
                assert_eq!((&a ^ &b).to_vec()?, table(|a, b| a ^ b), "{device}");
                assert_eq!((&a << &b).to_vec()?, table(left), "{device}");
                assert_eq!((&a >> &b).to_vec()?, table(right), "{device}");
                assert_eq!((!&b).to_vec()?, numbers.iter().map(|b| !b).collect::<Vec<_>>(), "{device}");
            }
        })*};
    }
    check!(u8 i32 u32 i64 u64);
    assert_eq!((1 << Tensor::new([0u32, 3, 31])).to_vec()?, [1, 8, 1 << 31]);
    assert_eq!((Tensor::new([-7i64, 7]) >> 1).to_vec()?, [-4, 3]);
    Ok(())
}
