//! The CTC loss against PyTorch's, and against a sum over every alignment.

use std::path::Path;

use shapewise::Element;
use shapewise::nn::unreduced;
use shapewise::prelude::*;

use crate::common::*;

type Indices = DynTensor<i64>;

fn fixture<T: Element>(blank: usize, name: &str) -> DynTensor<T> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/sequences.safetensors");
    TensorFile::open(path).unwrap().get(&format!("blank{blank}.{name}")).unwrap()
}

/// The targets, and both lengths.
fn sequences(blank: usize, device: Device) -> [Indices; 3] {
    ["targets", "input_lengths", "target_lengths"].map(|name| on(device, &fixture(blank, name)))
}

fn assert_like_pytorch<T: shapewise::Float>(blank: usize, device: Device, tolerance: f64) {
    let logits = on(device, &fixture::<f64>(blank, "logits").cast::<T>());
    let [targets, frames, labels] = &sequences(blank, device);
    let (plain, finite) = (Ctc::new().blank(blank), Ctc::new().blank(blank).zero_infinity());
    let each = |options: &Ctc, logits: &DynTensor<T>| {
        options.unreduced(&logits.log_softmax::<-1>(), targets, frames, labels)
    };
    let mean = |logits: &DynTensor<T>| finite.loss(&logits.log_softmax::<-1>(), targets, frames, labels);
    let cases = [
        ("each", values(&each(&plain, &logits))),
        ("finite_each", values(&each(&finite, &logits))),
        ("finite_mean", values(&mean(&logits))),
        ("finite_mean_gradient", values(&grad(&logits, mean))),
        ("each_gradient", values(&grad(&logits, |logits| each(&plain, logits).sum_all()))),
    ];
    for (name, got) in cases {
        // Where there is no alignment, only that the gradient is not finite counts.
        let as_nan = |x: f64| if name.ends_with("gradient") && !x.is_finite() { f64::NAN } else { x };
        let [got, expected] = [got, values(&fixture::<f64>(blank, name))]
            .map(|all| all.into_iter().map(as_nan).collect::<Vec<_>>());
        assert_near(&format!("{name}, blank {blank} on {device}"), &got, &expected, tolerance, tolerance);
    }
}

#[test]
fn losses_and_gradients_match_pytorch() {
    for device in devices() {
        assert_like_pytorch::<f64>(0, device, 1e-12);
        assert_like_pytorch::<f32>(3, device, 1e-5);
    }
}

#[test]
fn the_loss_sums_every_alignment_and_has_its_true_derivatives() -> Result<()> {
    const TARGET: [usize; 3] = [2, 2, 1];
    // They are not normalized, and one is the logarithm of 0.
    let mut scores = values(&normal(&[6, 3], &mut Rng::new(0)));
    let finite = Tensor::<shape![6, 3], f64>::from_slice(&scores, [6, 3])?;
    scores[4] = f64::NEG_INFINITY;
    let mut total = 0.;
    for number in 0..3usize.pow(6) {
        let mut path: Vec<usize> = (0..6).map(|frame| number / 3usize.pow(frame) % 3).collect();
        let score: f64 = path.iter().enumerate().map(|(frame, class)| scores[3 * frame + class]).sum();
        path.dedup();
        path.retain(|&class| class != 0);
        total += if path == TARGET { score.exp() } else { 0. };
    }
    let targets = Tensor::new(TARGET.map(|label| label as u8));
    let loss =
        |scores: &Tensor<shape![6, 3], f64>| ctc_loss(scores, &targets, &Tensor::new(6u8), &Tensor::new(3u8));
    let scores = Tensor::from_slice(&scores, [6, 3])?;
    assert_near("loss", &values(&loss(&scores)), &[-total.ln() / 3.], 1e-12, 0.);
    // Each frame is in one state or another.
    assert_near("gradient", &values(&grad(&scores, loss).sum::<1>()), &[-1. / 3.; 6], 1e-12, 0.);
    gradcheck(&finite, loss)?;
    gradcheck(&finite, |scores| grad(scores, loss))
}

#[test]
fn a_mapped_loss_is_that_of_the_batch() {
    let device = cpus()[0];
    let logits = on(device, &fixture::<f64>(0, "logits"));
    let [targets, frames, labels] = sequences(0, device);
    let mapped = vmap((&logits, &targets, &frames, &labels), |(logits, targets, frames, labels)| {
        unreduced::ctc_loss(&logits.log_softmax::<-1>(), targets, frames, labels)
    });
    assert_near("vmap", &values(&mapped), &values(&fixture::<f64>(0, "each")), 1e-12, 0.);
}

#[test]
fn what_lies_past_the_lengths_is_ignored() {
    let log_probabilities = tensor(&[-0.5f32, -1., f32::NAN, f32::INFINITY], &[1, 2, 2]);
    let one = vector(&[1i64]);
    let loss = |x: &DynTensor| ctc_loss(x, &tensor(&[1i64, 99], &[1, 2]), &one, &one);
    assert_values(&loss(&log_probabilities), &[1.]);
    assert_values(&grad(&log_probabilities, loss), &[0., -1., 0., 0.]);
}

#[test]
fn any_axis_may_be_empty() {
    for device in devices() {
        for (batch, frames, labels) in [(0, 2, 1), (2, 0, 1), (2, 3, 0)] {
            let x = on(device, &DynTensor::full_sized(Sizes::any([batch, frames, 2]), -1f32));
            let targets = Indices::ones_sized(Sizes::any([batch, labels]));
            let lengths = [frames as i64, 0].map(|length| Indices::full_sized(Sizes::any([batch]), length));
            let each = |x: &DynTensor| unreduced::ctc_loss(x, &targets, &lengths[0], &lengths[1]);
            assert_values(&each(&x), &vec![frames as f64; batch]);
            assert_values(&grad(&x, |x| each(x).sum_all()), &[-1., 0.].repeat(batch * frames));
        }
    }
}

#[test]
fn a_compiled_step_learns_an_alignment_and_refuses_an_impossible_one() -> Result<()> {
    let mut logits = Param::new(Tensor::<shape![1, 4, 3]>::zeros());
    let mut optimizer = Adam::new(0.3);
    let mut step =
        TrainStep::new(&mut logits, &mut optimizer, |logits, targets: &Tensor<shape![1, 3], u32>| {
            ctc_loss(
                &logits.tensor().log_softmax::<-1>(),
                targets,
                &Tensor::new([4u32]),
                &Tensor::new([3u32]),
            )
        });
    for _ in 0..30 {
        step.call(&Tensor::new([[2, 2, 1]]))?;
    }
    assert!(matches!(step.call(&Tensor::new([[1, 1, 1]])), Err(Error::NonFiniteGradients { .. })));
    assert_eq!(step.model().tensor().argmax::<-1>().to_vec()?, [2, 0, 2, 1]);
    Ok(())
}

#[test]
fn bad_lengths_and_labels_are_named() {
    let x = DynTensor::<f32>::zeros_sized(Sizes::any([1, 4, 3]));
    let cases = [
        ([1, 2], 5, 2, "an input length"),
        ([1, 2], -1, 2, "an input length"),
        ([1, 2], 4, 3, "a target length"),
        ([1, 2], 4, -1, "a target length"),
        ([1, 3], 4, 2, "not below the number of classes"),
        ([-1, 2], 4, 2, "not below the number of classes"),
        ([1, 0], 4, 2, "is the blank"),
    ];
    for device in devices() {
        for (targets, frames, labels, problem) in cases {
            let [frames, labels] = [frames, labels].map(|length: i64| on(device, &vector(&[length])));
            let loss = ctc_loss(&x, &on(device, &tensor::<i64>(&targets, &[1, 2])), &frames, &labels);
            assert_contains(&error_message(loss.item()), &["ctc_loss", problem, file!()]);
        }
    }
    let (targets, one, two) = (tensor(&[1u32], &[1, 1]), vector(&[1u32]), vector(&[1u32, 1]));
    let blank = panic_message(|| Ctc::new().blank(3).loss(&x, &targets, &one, &one));
    assert_contains(&blank, &["the blank is 3", "3 classes"]);
    assert_contains(&panic_message(|| ctc_loss(&x, &one, &one, &one)), &["one row of labels"]);
    assert_contains(&panic_message(|| ctc_loss(&x, &targets, &one, &two)), &["one length", "[2]"]);
}
