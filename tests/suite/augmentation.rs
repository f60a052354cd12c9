//! Random crops, flips and mixup, against plain loops and padding.

use std::collections::BTreeMap;

use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::common::*;

/// No two pixels are equal, and none is 0.
fn numbered(sizes: &[usize]) -> DynTensor {
    DynTensor::<f32>::arange_sized(Sizes::any(sizes)) + 1.0
}

/// For each image of `[.., 2, 4, 5]`, where in the image padded by 2 its crop of 5 by 3 lies.
fn places(images: &DynTensor, crops: &DynTensor, border: Border) -> Vec<(usize, usize)> {
    let padded = values(&match border {
        Border::Reflect => images.pad_reflect::<-2, 2, 2>().pad_reflect::<-1, 2, 2>(),
        Border::Edge => images.pad_edge::<-2, 2, 2>().pad_edge::<-1, 2, 2>(),
        _ => images.pad::<-2, 2, 2>(0.0).pad::<-1, 2, 2>(0.0),
    });
    let find = |(image, crop): (&[f64], &[f64])| {
        let fits = |&(top, left): &(usize, usize)| {
            (0..30).all(|at| crop[at] == image[at / 15 * 72 + (top + at / 3 % 5) * 9 + left + at % 3])
        };
        (0..4)
            .flat_map(|top| (0..7).map(move |left| (top, left)))
            .find(fits)
            .expect("it is no crop of its image")
    };
    padded.chunks(2 * 8 * 9).zip(values(crops).chunks(30)).map(find).collect()
}

#[test]
fn each_image_is_cropped_at_a_place_of_its_own_and_all_are_as_likely() {
    let images = numbered(&[4, 700, 2, 4, 5]);
    for border in [Border::Zeros, Border::Reflect, Border::Edge] {
        let crop = |images: &DynTensor| images.random_crop::<5, 3, 2>(border, &mut Rng::new(0));
        assert_eq!(*crop(&images).sizes(), [4, 700, 2, 5, 3]);
        for crops in [crop(&images), vmap(&images, |images| vmap(images, crop))] {
            let mut counts = BTreeMap::new();
            for place in places(&images, &crops, border) {
                *counts.entry(place).or_insert(0.0) += 1.0;
            }
            // Five standard deviations.
            assert_near(
                &format!("{border:?}"),
                &counts.into_values().collect::<Vec<_>>(),
                &[100.0; 28],
                49.0,
                0.0,
            );
        }
    }
}

#[test]
fn each_image_is_flipped_whole_with_the_probability() {
    let images = numbered(&[2000, 2, 3, 4]);
    let rng = &mut Rng::new(0);
    let cases = [
        (images.random_horizontal_flip(0.5, rng), images.flip::<-1>(), 1000.0, 112.0),
        (images.random_vertical_flip(0.1, rng), images.flip::<-2>(), 200.0, 67.0),
        (vmap(&images, |image| image.random_horizontal_flip(0.5, rng)), images.flip::<-1>(), 1000.0, 112.0),
        (images.random_horizontal_flip(0.0, rng), images.flip::<-1>(), 0.0, 0.0),
        (images.random_horizontal_flip(1.0, rng), images.flip::<-1>(), 2000.0, 0.0),
    ];
    for (got, flipped, expected, five_deviations) in cases {
        let equal_to =
            |other| values(&got).chunks(24).zip(values(other).chunks(24)).filter(|(a, b)| a == b).count();
        assert_eq!(equal_to(&images) + equal_to(&flipped), 2000);
        assert_near("flips", &[equal_to(&flipped) as f64], &[expected], five_deviations, 0.0);
    }
}

#[test]
fn mixup_blends_examples_and_targets_by_one_beta_share() {
    let (x, targets) =
        (Tensor::new([[1f32, 2.0], [10.0, 20.0], [100.0, 200.0]]), Tensor::<shape![3, 3]>::eye());
    let rng = &mut Rng::new(0);
    let mut variance = 0.0;
    for _ in 0..400 {
        let (mixed, mixed_targets) = x.mixup(&targets, 0.2, rng);
        let own = values(&mixed_targets)[0];
        let other = 1.0 - own;
        assert_values(&mixed_targets, &[own, 0.0, other, other, own, 0.0, 0.0, other, own]);
        let first = [own + 100.0 * other, 10.0 * own + other, 100.0 * own + 10.0 * other];
        assert_near("examples", &values(&mixed), first.map(|x| [x, 2.0 * x]).as_flattened(), 0.0, 1e-6);
        variance += (own - 0.5).powi(2) / 400.0;
    }
    // That of `Beta(a, a)` is `1 / (8 a + 4)`.
    assert_near("variance", &[variance], &[1.0 / 5.6], 0.022, 0.0);
}

fn augmented(images: &DynTensor<f64>, targets: &DynTensor<f64>) -> DynTensor<f64> {
    let rng = &mut Rng::new(3);
    let images = images.random_crop::<4, 4, 1>(Border::Reflect, rng).random_horizontal_flip(0.5, rng);
    let (images, targets) = images.random_crop::<3, 5, 2>(Border::Zeros, rng).mixup(targets, 2.0, rng);
    images.square() * targets
}

#[test]
fn they_have_gradients_and_are_the_same_on_every_device() -> Result<()> {
    let rng = &mut Rng::new(0);
    let (images, targets) =
        (normal(&[3, 2, 4, 3], rng).cast::<f64>(), normal(&[3, 1, 1, 1], rng).cast::<f64>());
    gradcheck((&images, &targets), |(images, targets)| augmented(images, targets))?;
    let crop = |image: &DynTensor<f64>| image.random_crop::<3, 3, 1>(Border::Edge, &mut Rng::new(0));
    gradcheck(&images, |images| vmap(images, crop))?;
    gradcheck(&images, |images| vmap(images, |image| grad(image, |image| crop(image).sin().sum_all())))?;
    let expected = values(&augmented(&images, &targets));
    for device in devices() {
        let got = values(&augmented(&on(device, &images), &on(device, &targets)));
        assert_near(&device.to_string(), &got, &expected, 1e-5, 1e-5);
    }
    let whole = numbered(&[6, 2, 4, 5]);
    let of_bytes = whole.cast::<u8>().random_crop::<5, 3, 2>(Border::Zeros, &mut rng.clone());
    assert_eq!(values(&of_bytes), values(&whole.random_crop::<5, 3, 2>(Border::Zeros, rng)));
    Ok(())
}

#[test]
fn bad_settings_name_the_op_and_the_cause() {
    let (images, rng) = (numbered(&[2, 3, 4, 4]), &mut Rng::new(0));
    let crop = |images: &DynTensor, side, padding, border| {
        images.random_crop_sized(Dyn::size(side), Dyn::size(side), padding, border, &mut Rng::new(0))
    };
    assert_contains(
        &panic_message(|| crop(&images, 7, 1, Border::Zeros)),
        &["random_crop", "7 pixels out of 6"],
    );
    assert_contains(&panic_message(|| crop(&images, 4, 4, Border::Reflect)), &["cannot reflect 4"]);
    assert_contains(&panic_message(|| crop(&numbered(&[4, 4]), 4, 0, Border::Edge)), &["channels", "[4, 4]"]);
    assert_contains(&panic_message(|| images.random_vertical_flip(1.5, rng)), &["probability", "1.5"]);
    assert_contains(
        &panic_message(|| images.mixup(&numbered(&[3]), 1.0, rng)),
        &["one target for each example"],
    );
    assert_contains(&panic_message(|| images.mixup(&numbered(&[2]), 0.0, rng)), &["alpha", "above 0"]);
    assert!(values(&crop(&numbered(&[0, 3, 4, 4]), 4, 1, Border::Zeros)).is_empty());
}

type Images = Tensor<shape![Batch, 3, 8, 8]>;
type Labels = Tensor<shape![Batch], u32>;

fn examples(count: usize) -> (Images, Labels) {
    let rng = &mut Rng::new(0);
    let images = Tensor::uniform_sized(sizes![Batch::size(count), 3, 8, 8], rng);
    (images, Tensor::randint_sized(sizes![Batch::size(count)], 0, 10, rng))
}

fn recipe((images, labels): &(Images, Labels), rng: &mut Rng) -> (Images, Tensor<shape![Batch, 10]>) {
    let images = images.random_crop::<8, 8, 4>(Border::Reflect, rng).random_horizontal_flip(0.5, rng);
    images.mixup(&labels.one_hot::<Const<10>>(), 0.2, rng)
}

#[test]
fn nine_hundred_augmented_batches_compile_at_most_three_plans() -> Result<()> {
    let data = examples(90 * 7);
    eval(&data)?;
    let batches = Batches::new(data.transformed(|batch, rng| recipe(&batch, rng)), 7)?.shuffled(0);
    let (all, profile) = Profile::record(|| {
        let batches = (0..10).flat_map(|epoch| batches.epoch(epoch)).map(Result::unwrap);
        batches
            .map(|batch| eval(&batch).map(|()| bits(&batch.0)))
            .collect::<Result<std::collections::BTreeSet<_>>>()
    });
    assert_eq!(all?.len(), 900);
    assert!((1..=3).contains(&profile.plans_compiled), "{}", profile.plans_compiled);
    Ok(())
}

#[test]
fn a_compiled_step_augments_as_the_ordinary_loop_does() -> Result<()> {
    let loss = |model: &Linear<192, 10>, batch: &(Images, Labels), rng: &mut Rng| {
        let (images, targets) = recipe(batch, rng);
        CrossEntropy::new().label_smoothing(0.1).soft_loss(&model.forward(&images.flatten()), &targets)
    };
    let (batch, rng) = (examples(5), &mut Rng::new(1));
    let [mut plain, mut compiled] = [(); 2].map(|()| Linear::<192, 10>::new(&mut Rng::new(2)));
    let [mut for_plain, mut for_compiled] = [(); 2].map(|()| Sgd::new(0.01));
    let mut step = TrainStep::with_rng(&mut compiled, &mut for_compiled, rng.clone(), |model, batch, rng| {
        let loss = loss(model, batch, rng);
        (loss.clone(), loss)
    });
    for _ in 0..5 {
        let (expected, grads) = value_and_grad(&plain, |model| loss(model, &batch, rng));
        for_plain.step(&mut plain, grads)?;
        assert_eq!(step.call(&batch)?.item()?, expected.item()?);
    }
    assert_eq!(weights(step.model()), weights(&plain));
    Ok(())
}
