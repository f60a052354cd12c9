//! Complex tensors and FFTs.

use std::f64::consts::TAU;

use shapewise::Float;
use shapewise::prelude::*;
use shapewise::shape::Bins;

use crate::common::*;
use crate::science_cases::{Case, calls, case};

fn complex<T: Float>(parts: &[DynTensor<T>]) -> Complex<Any, T> {
    Complex::new(parts[0].clone(), parts[1].clone())
}

fn parts<T: Float, const N: usize>(values: [Complex<Any, T>; N]) -> Vec<DynTensor<T>> {
    values.into_iter().flat_map(|z| [z.re, z.im]).collect()
}

fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!("unary", |x| {
            let z = complex(x);
            [vec![z.abs(), z.angle()], parts([z.exp(), z.log(), z.conj()])].concat()
        }),
        case!("polar", |x| parts([Complex::polar(&x[0], &x[1])])),
        case!("binary", |x| {
            let (a, b) = (complex(x), complex(&x[2..]));
            parts([&a + &b, &a - &b, &a * &b, a / b])
        }),
        case!("matmul", |x| parts([complex(x).matmul(&complex(&x[2..]))])),
        case!("matmul", |x| parts([complex(x).product(&complex(&x[2..]), |a, b| a.matmul(b))])),
        case!("few_bins", |x| vec![complex(x).irfft::<0, Const<10>>()]),
        case!("rfft2", |x| parts([x[0].rfft::<1>().fft::<0>()])),
        case!("irfft2", |x| vec![complex(x).ifft::<0>().irfft::<1, Const<6>>()]),
    ];
    macro_rules! with_real {
        ($type:ty) => {
            Box::new(|x: &[DynTensor<$type>]| {
                let (z, real) = (complex(x), &x[2]);
                parts([&z + real, &z - real, &z * real, &z / real, -z * 3.0 + 1.0])
            })
        };
    }
    cases.push(Case { name: "with_real".to_owned(), single: with_real!(f32), double: with_real!(f64) });
    for n in [1, 2, 7, 12, 37] {
        cases.push(case!(format!("fft_{n}"), |x| parts([complex(x).fft::<-1>(), complex(x).ifft::<-1>()])));
        cases.push(case!(format!("rfft_{n}"), |x| parts([x[0].rfft::<-1>()])));
        cases.push(case!(format!("irfft_{n}"), move |x| vec![complex(x).irfft_sized::<-1, _>(Dyn::size(n))]));
    }
    cases
}

#[test]
fn values_and_gradients_match_pytorch() {
    cases().iter().for_each(Case::matches_pytorch);
}

#[test]
fn further_derivatives_match_finite_differences() {
    cases().iter().for_each(Case::has_further_derivatives);
}

#[test]
fn vmap_matches_a_loop() {
    cases().iter().for_each(Case::maps_like_a_loop);
}

#[test]
fn long_transforms_match_the_definition() {
    // A power of 2, mixed radices, and primes for Rader's and for Bluestein's algorithm.
    for n in [4096, 1000, 1009, 2039] {
        let x = normal(&[n], &mut Rng::new(0));
        let samples = values(&x);
        let (whole, half) = (Complex::from(x.clone()).fft::<0>(), x.rfft::<0>());
        for k in [0, 1, 17, n / 2] {
            let sum = |wave: fn(f64) -> f64| {
                let angle = |at: usize| -TAU * (at * k % n) as f64 / n as f64;
                samples.iter().enumerate().map(|(at, x)| x * wave(angle(at))).sum::<f64>()
            };
            for z in [&whole, &half] {
                let got = [values(&z.re)[k], values(&z.im)[k]];
                assert_near(&format!("bin {k} of {n}"), &got, &[sum(f64::cos), sum(f64::sin)], 1e-4, 0.0);
            }
        }
        assert_near("back", &values(&half.irfft_sized::<0, _>(Dyn::size(n))), &samples, 1e-5, 0.0);
    }
}

#[test]
fn any_layout_gives_the_bits_of_a_dense_copy() {
    let x = normal(&[3, 8, 6], &mut Rng::new(0));
    let views = [
        x.flip::<2>(),
        x.flip::<0>().narrow::<2, Const<5>>(1),
        x.transpose::<0, 2>(),
        x.at::<1>(2).expand_sized(Sizes::any([4, 3, 6])),
        x.narrow::<2, One>(3).expand_sized(Sizes::any([3, 8, 4])),
        DynTensor::ones_sized(Sizes::any([2, 5])),
    ];
    for view in views {
        let spectrum = view.rfft::<-1>();
        eval(&spectrum).unwrap();
        let dense = tensor(&view.to_vec().unwrap(), &view.sizes()).rfft::<-1>();
        assert_eq!([bits(&spectrum.re), bits(&spectrum.im)], [bits(&dense.re), bits(&dense.im)]);
    }
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let run = |threads| {
        with_threads(threads, || {
            let x = normal(&[70, 360], &mut Rng::new(0));
            bits(&x.rfft::<1>().fft::<0>().irfft::<1, Const<361>>())
        })
    };
    assert_eq!(run(1), run(3));
}

#[test]
fn a_mapped_transform_and_its_gradient_are_one_call_each() {
    let rng = &mut Rng::new(0);
    let z = Complex::new(Tensor::<shape![5, 16]>::normal(rng), Tensor::normal(rng));
    let (result, profile) =
        Profile::record(|| eval(vmap(&z, |z| grad(&z, |z| z.fft::<0>().abs().sum_all()))));
    result.unwrap();
    assert_eq!([calls(&profile, "fft"), calls(&profile, "ifft")], [1, 1], "{profile}");
}

#[test]
fn lengths_are_in_the_types() {
    fn low_pass<N: Dim>(x: &Tensor<shape![2, N]>) -> Tensor<shape![2, N]> {
        let spectrum: Complex<shape![2, Bins<N>]> = x.rfft::<1>();
        spectrum.narrow::<1, One>(0).irfft_sized::<1, _>(x.size::<1>())
    }
    let x = Tensor::new([[1.0f32, 2.0, 3.0, 4.0, 5.0], [0.0, 0.0, 5.0, 0.0, 0.0]]);
    assert_values(&low_pass(&x), &[3.0, 3.0, 3.0, 3.0, 3.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
    assert_values(&(x.rfft::<1>() * Tensor::new([1.0f32, 0.0, 0.0])).re, &[15.0, 0.0, 0.0, 5.0, 0.0, 0.0]);
}

#[test]
fn wrong_sizes_are_explained() {
    let zeros = |sizes: &[usize]| DynTensor::<f32>::zeros_sized(Sizes::any(sizes));
    assert_contains(&panic_message(|| zeros(&[2, 0]).rfft::<1>()), &["rfft", "at least 1 element"]);
    assert_contains(&panic_message(|| Complex::new(zeros(&[2]), zeros(&[3]))), &["[2] and [3]"]);
    assert_contains(
        &panic_message(|| Complex::from(zeros(&[6])).irfft::<0, Const<8>>()),
        &["8 real values have at most 5 frequencies, but there are 6"],
    );
    assert_eq!(*zeros(&[0, 4]).rfft::<1>().re.sizes(), [0, 3]);
    for device in devices() {
        assert!(values(&on(device, &zeros(&[0, 4])).rfft::<1>().re).is_empty());
    }
}

#[test]
fn extreme_magnitudes_neither_overflow_nor_vanish() {
    let z = Complex::new(Tensor::new([3e30f32, 3e-30, 0.0]), Tensor::new([4e30f32, -4e-30, 0.0]));
    assert_near("abs", &values(&z.abs()), &[5e30, 5e-30, 0.0], 0.0, 1e-6);
    assert_near("recip", &values(&z.recip().re)[..2], &[1.2e-31, 1.2e29], 0.0, 1e-6);
    let slopes = grad(&z, |z| z.abs().sum_all());
    assert_values(&slopes.re, &[0.6, 0.6, 0.0]);
    assert_values(&slopes.im, &[0.8, -0.8, 0.0]);
}

#[test]
fn half_precision_is_transformed_in_f32() {
    let x = Tensor::new([1.0f32, 2.0, 3.0, 4.0]).cast::<bf16>();
    assert_values(&x.rfft::<0>().im, &[0.0, 2.0, 0.0]);
    assert_values(&grad(&x, |x| x.rfft::<0>().re.sum_all()), &[3.0, 0.0, 1.0, 0.0]);
}

/// The layer of a Fourier neural operator, from 2 channels to 3 on 4 modes.
#[derive(Module, Clone)]
struct Spectral {
    weight: ComplexParam<shape![2, 3, 4]>,
}

impl Spectral {
    fn forward<B: Dim, N: Dim>(&self, x: &Tensor<shape![B, N, 2]>) -> Tensor<shape![B, N, 3]> {
        let modes = x.rfft::<1>().narrow::<1, Const<4>>(0);
        let mixed = modes.product(&self.weight.tensor(), |x, w| einsum!("bmi,iom->bmo", x, w));
        mixed.irfft_sized::<1, _>(x.size::<1>())
    }
}

#[test]
fn a_compiled_step_of_a_spectral_layer_learns_as_the_ordinary_loop_does() -> Result<()> {
    type Signals = Tensor<shape![Batch, Seq, 2]>;
    let layer = |seed| {
        let rng = &mut Rng::new(seed);
        Spectral { weight: ComplexParam::new(Complex::new(Tensor::normal(rng), Tensor::normal(rng))) }
    };
    let x = Signals::normal_sized(sizes![Batch::size(8), Seq::size(11), 2], &mut Rng::new(2));
    let target = layer(1).forward(&x);
    target.eval()?;
    let loss = |model: &Spectral, x: &Signals| mse_loss(&model.forward(x), &target);
    let (mut plain, mut compiled) = (layer(0), layer(0));
    let (mut first, mut second) = (Sgd::new(2.0), Sgd::new(2.0));
    let mut step = TrainStep::new(&mut compiled, &mut second, loss);
    let mut losses = Vec::new();
    for _ in 0..40 {
        let (value, grads) = value_and_grad(&plain, |model| loss(model, &x));
        first.step(&mut plain, grads)?;
        losses.push(value.item()?);
        assert_eq!(step.call(&x)?.item()?, value.item()?);
    }
    assert!(losses[39] < losses[0] / 100.0, "{losses:?}");
    assert_eq!(weights(step.model()), weights(&plain));
    let paths: Vec<_> = plain.parameters().into_iter().map(|(path, _)| path).collect();
    assert_eq!(paths, ["weight.re", "weight.im"]);
    Ok(())
}
