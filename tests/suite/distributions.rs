//! Distributions, the gamma functions and soft targets. The fixture is from `tests/fixtures/make_data.py`.

use shapewise::Float;
use shapewise::distributions::{Beta, Categorical, Normal};
use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::common::*;

type Inputs<T> = [DynTensor<T>; 3];
type Case<T> = (&'static str, fn(&Inputs<T>) -> DynTensor<T>);

fn cases<T: Float>() -> Vec<Case<T>> {
    vec![
        ("lgamma", |[a, b, x]| a.lgamma() + (-b).lgamma() * x),
        ("digamma", |[a, b, x]| a.digamma() + (-b).digamma() * x),
        ("normal_log_prob", |[a, b, x]| Normal::new(a, b.at::<0>(0)).log_prob(x)),
        ("normal_entropy", |[a, b, _]| Normal::new(a, b.at::<0>(0)).entropy()),
        ("normal_moments", |[a, b, x]| Normal::new(a, b).mean() + Normal::new(a, b).variance() * x),
        ("normal_kl", |[a, b, x]| Normal::new(x, a).kl_divergence(&Normal::new(x.at::<0>(0), b.at::<0>(1)))),
        ("beta_log_prob", |[a, b, x]| Beta::new(a, b.at::<0>(0)).log_prob(x)),
        ("beta_entropy", |[a, b, _]| Beta::new(a, b).entropy()),
        ("beta_moments", |[a, b, x]| Beta::new(a, b).mean() + Beta::new(a, b).variance() * x),
        ("beta_kl", |[a, b, x]| Beta::new(a, b).kl_divergence(&Beta::new(x.at::<0>(0), b.at::<0>(1)))),
        ("categorical_log_prob", |[a, _, _]| {
            let classes = DynTensor::<u32>::on_any_device(vec![4, 0, 2, 1, 1, 3], [2, 3]).unwrap();
            Categorical::from_logits(&a.log()).log_prob(&classes)
        }),
        ("categorical_entropy", |[a, _, _]| Categorical::from_probs(a).entropy()),
        ("categorical_probs", |[_, _, x]| Categorical::from_logits(x).probs()),
        ("categorical_kl", |[_, b, x]| {
            Categorical::from_logits(x).kl_divergence(&Categorical::from_probs(&b.at::<0>(0)))
        }),
        ("soft_cross_entropy", |[a, _, x]| soft_cross_entropy(&a.log(), x).into_dyn()),
        ("smoothed_soft_cross_entropy", |[a, _, x]| {
            CrossEntropy::new().label_smoothing(0.1).soft_loss(&a.log(), x).into_dyn()
        }),
    ]
}

fn fixture(name: &str) -> DynTensor<f64> {
    TensorFile::open(fixture_file("../data/formulas.safetensors")).unwrap().get(name).unwrap()
}

fn match_pytorch<T: Float>(device: Device, tolerance: f64) {
    let inputs = ["a", "b", "x"].map(|name| on(device, &fixture(name).cast::<T>()));
    for (name, case) in cases::<T>() {
        let y = case(&inputs);
        assert_eq!(*y.sizes(), *fixture(name).sizes(), "{name}");
        assert_near(name, &values(&y), &values(&fixture(name)), tolerance, tolerance);
        let weights = DynTensor::<T>::arange_sized(y.sizes()).cos();
        let gradients = grad(&inputs, |inputs| (case(inputs) * &weights).sum_all());
        let expected = values(&fixture(&format!("{name}.gradients")));
        // PyTorch's trigamma has only nine digits.
        let tolerance = tolerance.max(1e-8);
        assert_near(
            &format!("the gradient of {name}"),
            &gradients.each_ref().map(values).concat(),
            &expected,
            tolerance,
            tolerance,
        );
    }
}

#[test]
fn values_and_gradients_match_pytorch() {
    match_pytorch::<f64>(Device::cpu(), 1e-11);
    match_pytorch::<f64>(Device::reference(), 1e-11);
    match_pytorch::<f32>(Device::cpu(), 2e-5);
}

#[test]
fn the_gamma_functions_match_at_their_poles_and_far_out() {
    let x = fixture("edges");
    assert_near("lgamma", &values(&x.lgamma()), &values(&fixture("edges.lgamma")), 1e-14, 1e-14);
    assert_near("digamma", &values(&x.digamma()), &values(&fixture("edges.digamma")), 1e-14, 1e-14);
}

#[test]
fn second_derivatives_match_finite_differences_and_vmap_matches_the_batch() -> Result<()> {
    let x = Tensor::new([-1.3f64, 0.4, 1.0, 2.0, 9.5]);
    gradcheck(&x, |x| grad(x, |x| x.lgamma().square().sum_all()))?;
    gradcheck(&x, |x| grad(x, |x| x.digamma().sum_all()))?;
    let [a, b, x] = ["a", "b", "x"].map(fixture);
    let mapped = vmap((&a, &x), |(a, x)| Beta::new(a, b.at::<0>(0)).log_prob(x));
    assert_near("vmap", &values(&mapped), &values(&fixture("beta_log_prob")), 1e-11, 1e-11);
    Ok(())
}

#[test]
fn edges_have_their_limits_and_bad_parameters_give_nan() {
    let never = f32::NEG_INFINITY;
    let masked = Tensor::new([0.0, never, 0.0]);
    let coin = Categorical::from_logits(&masked);
    assert_values(&coin.entropy(), &[2f64.ln()]);
    assert_values(&coin.log_prob(&Tensor::new([0u32, 1])), &[-2f64.ln(), never.into()]);
    assert_values(&coin.kl_divergence(&coin), &[0.0]);
    assert_values(
        &coin.kl_divergence(&Categorical::from_probs(&Tensor::new([1.0, 1.0, 0.0]))),
        &[f64::INFINITY],
    );
    assert_values(&grad(&masked, |x| Categorical::from_logits(x).entropy()), &[0.0; 3]);
    assert_values(&grad(masked.exp(), |p| Categorical::from_probs(p).entropy()), &[0.0; 3]);
    assert_values(&soft_cross_entropy(&masked, &Tensor::new([0.5, 0.0, 0.5])), &[2f64.ln()]);
    assert_contains(&error_message(coin.log_prob(&Tensor::new(3u32)).item()), &["3", "distributions.rs"]);

    assert_values(
        &Beta::new(1f32, 2f32).log_prob(Tensor::new([0.0, 1.0, 1.5])),
        &[2f64.ln(), never.into(), f64::NAN],
    );
    let rng = &mut Rng::new(0);
    assert_values(&Beta::new(Tensor::new([0.0, -0.5, f32::NAN]), 1.0).sample(rng), &[f64::NAN; 3]);
    assert_values(&Normal::new(3.0, Tensor::new([0f32, -1.0])).sample(rng), &[3.0, f64::NAN]);
    let half = values(&Beta::new(f16::from_f32(0.01), f16::from_f32(0.01)).sample_n(Dyn::size(99), rng));
    assert!(half.iter().all(|&x| x > 0.0 && x < 1.0));

    let [two, three] = [2, 3].map(|size| normal(&[size], rng));
    assert_contains(&panic_message(|| Normal::new(&two, &three)), &["Normal", "[2]", "[3]"]);
    assert_contains(&panic_message(|| soft_cross_entropy(&two, &three)), &["one target for each logit"]);
    assert_contains(&panic_message(|| Categorical::from_logits(&normal(&[0], rng))), &["at least 1"]);
}

const SAMPLES: usize = 40_000;

/// Within five standard errors.
#[track_caller]
fn assert_mean(name: &str, samples: &[f64], expected: f64) {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let variance = samples.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
    assert_near(name, &[mean], &[expected], 5.0 * (variance / count).sqrt(), 0.0);
}

#[test]
fn beta_samples_and_their_gradients_have_the_moments_of_the_distribution() {
    let rng = &mut Rng::new(0);
    for (a, b) in [(0.01, 0.02), (0.2, 0.2), (1.0, 1.0), (0.5, 30.0), (5.0, 2.0), (300.0, 0.7), (1e6, 3e6)] {
        let name = format!("Beta({a}, {b})");
        let [alpha, beta] = [a, b].map(|x| Tensor::<shape![{ SAMPLES }]>::full(x as f32));
        let sample = |alpha: &Tensor<_>, beta: &Tensor<_>| Beta::new(alpha, beta).sample(&mut rng.clone());
        let x = values(&sample(&alpha, &beta));
        assert!(x.iter().all(|&x| x > 0.0 && x < 1.0), "{name}");
        let (total, mean) = (a + b, a / (a + b));
        let variance = a * b / (total * total * (total + 1.0));
        let third = 2.0 * (b - a) * variance / (total * (total + 2.0));
        for (power, moment) in [(1, 0.0), (2, variance), (3, third)] {
            assert_mean(&name, &x.iter().map(|x| (x - mean).powi(power)).collect::<Vec<_>>(), moment);
        }

        let (by_alpha, by_beta) = grad((&alpha, &beta), |(alpha, beta)| sample(alpha, beta).sum_all());
        assert_mean(&name, &values(&by_alpha), b / (total * total));
        assert_mean(&name, &values(&by_beta), -a / (total * total));
        let of_variance: Vec<f64> =
            x.iter().zip(values(&by_alpha)).map(|(x, slope)| 2.0 * (x - mean) * slope).collect();
        assert_mean(&name, &of_variance, variance * (1.0 / a - 2.0 / total - 1.0 / (total + 1.0)));
        rng.next_u64();
    }
}

#[test]
fn samples_follow_their_distribution_functions() {
    let (rng, count) = (&mut Rng::new(1), Dyn::size(SAMPLES));
    let cases: [(&str, f64, f64, fn(f64) -> f64); 4] = [
        ("arcsine", 0.5, 0.5, |x| x.sqrt().asin() / std::f64::consts::FRAC_PI_2),
        ("small", 0.03, 1.0, |x| x.powf(0.03)),
        ("large", 1.0, 5000.0, |x| 1.0 - (1.0 - x).powi(5000)),
        ("hill", 2.0, 2.0, |x| x * x * (3.0 - 2.0 * x)),
    ];
    for (name, a, b, share_below) in cases {
        let mut x = values(&Beta::new(a, b).sample_n(count, rng));
        x.sort_by(f64::total_cmp);
        let ranks: Vec<f64> = (0..SAMPLES).map(|rank| rank as f64 / SAMPLES as f64).collect();
        // The bound of Kolmogorov and Smirnov, which one run in 100,000 would exceed.
        assert_near(
            name,
            &x.into_iter().map(share_below).collect::<Vec<_>>(),
            &ranks,
            2.5 / (SAMPLES as f64).sqrt(),
            0.0,
        );
    }

    let x = values(&Normal::new(3f32, 2f32).sample_n(count, rng));
    for (bound, share) in [(-1.0, 0.022_750), (3.0, 0.5), (5.0, 0.841_345)] {
        assert_mean("normal", &x.iter().map(|&x| f64::from(x < bound)).collect::<Vec<_>>(), share);
    }
    let weights = Tensor::new([[1f32, 0.0, 3.0], [1.0, 8.0, 1.0]]);
    let classes = values(&Categorical::from_probs(&weights).sample_n(count, rng).cast::<u32>());
    for (row, class, share) in [(0, 0.0, 0.25), (0, 1.0, 0.0), (1, 1.0, 0.8), (1, 2.0, 0.1)] {
        assert_mean(
            "categorical",
            &classes[row..].iter().step_by(2).map(|&x| f64::from(x == class)).collect::<Vec<_>>(),
            share,
        );
    }
}

#[test]
fn a_normal_sample_moves_with_its_parameters() -> Result<()> {
    let parameters = (Tensor::new([[0.5f64, -1.0], [2.0, 0.0]]), Tensor::new([0.3f64, 4.0]));
    gradcheck(parameters, |(mean, std)| Normal::new(mean, std).sample(&mut Rng::new(0)))
}

#[test]
fn examples_under_vmap_draw_apart_and_get_gradients_of_their_own() {
    let alpha = Tensor::<shape![{ SAMPLES }]>::full(2.0);
    let sample = |alpha: &Tensor<shape![]>| Beta::new(alpha, 3.0).sample(&mut Rng::new(0));
    let x = values(&vmap(&alpha, sample));
    assert_mean("variance", &x.iter().map(|x| (x - 0.4).powi(2)).collect::<Vec<_>>(), 0.04);
    assert_mean("inside", &values(&vmap(&alpha, |alpha| grad(alpha, sample))), 0.12);
    assert_mean("outside", &values(&grad(&alpha, |alpha| vmap(alpha, sample).sum_all())), 0.12);
}

#[test]
fn a_compiled_step_draws_what_the_ordinary_loop_does() -> Result<()> {
    let loss = |model: &Linear<3, 4>, x: &Tensor<shape![5, 3]>, rng: &mut Rng| {
        let y = model.forward(x);
        let (policy, prior) = (Categorical::from_logits(&y), Beta::new(y.exp(), 0.7));
        let action = policy.log_prob(&policy.sample(rng)).sum_all();
        action + (Normal::new(&y, 0.5).sample(rng) * prior.sample(rng) + prior.entropy()).sum_all()
    };
    let (x, rng) = (Tensor::normal(&mut Rng::new(0)), &mut Rng::new(1));
    let [mut plain, mut compiled] = [(); 2].map(|()| Linear::<3, 4>::new(&mut Rng::new(2)));
    let [mut for_plain, mut for_compiled] = [(); 2].map(|()| Sgd::new(0.01));
    let mut step = TrainStep::with_rng(&mut compiled, &mut for_compiled, rng.clone(), |model, x, rng| {
        let loss = loss(model, x, rng);
        (loss.clone(), loss)
    });
    for _ in 0..5 {
        let (expected, grads) = value_and_grad(&plain, |model| loss(model, &x, rng));
        for_plain.step(&mut plain, grads)?;
        assert_eq!(step.call(&x)?.item()?, expected.item()?);
    }
    assert_eq!(weights(step.model()), weights(&plain));
    Ok(())
}
