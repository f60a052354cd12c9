//! Augmentation and distributions, whose draws must be the same on every device.

use shapewise::distributions::{Beta, Categorical, Normal};
use shapewise::prelude::*;

use crate::check::{Check, Output, normal, with_gradients};

pub fn all() -> Vec<Check> {
    vec![Check::new("augmentation", augmentation), Check::new("distributions", distributions)]
}

fn augmentation(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[5, 3, 6, 7], 0, device)?, normal(&[5, 4], 1, device)?];
    Output::all(&with_gradients(inputs, |[images, targets]| {
        let rng = &mut Rng::new(0);
        let images = images.random_crop::<6, 6, 2>(Border::Reflect, rng).random_horizontal_flip(0.5, rng);
        let (images, targets) = images.random_crop::<5, 4, 1>(Border::Zeros, rng).mixup(targets, 2.0, rng);
        &images * soft_cross_entropy(&images.sum_over::<axes![1, 2]>(), &targets)
    }))
}

fn distributions(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[5, 7], 0, device)?, normal(&[7], 1, device)?];
    Output::all(&with_gradients(inputs, |[a, b]| {
        let rng = &mut Rng::new(0);
        let (beta, classes) = (Beta::new(a.exp(), b.exp()), Categorical::from_logits(a));
        let of_rows = classes.log_prob(&classes.sample(rng)) + classes.entropy();
        let of_elements = beta.sample(rng) * Normal::new(a, b.exp()).sample(rng) + beta.log_prob(0.3);
        of_elements + of_rows.unsqueeze::<1>()
    }))
}
