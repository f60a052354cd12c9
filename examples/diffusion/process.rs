//! The diffusion. At an angle `a` from 0 to a right one, an image has become `cos(a) image + sin(a) noise`, and the network
//! predicts how that moves with the angle.

use std::f32::consts::FRAC_PI_2;

use shapewise::prelude::*;

use crate::unet::{Batch, Maps, TIME, Time, Unet};

pub const SIDE: usize = 28;

/// With values from -1 to 1.
pub type Images = Maps<One, Const<SIDE>, Const<SIDE>>;
type Angles = Tensor<shape![Batch, 1, 1, 1]>;

/// Sines and cosines of many frequencies.
fn embedding(angles: &Angles) -> Time {
    let frequencies = Tensor::<shape![{ TIME / 2 }]>::linspace(0.0, 6.0).exp();
    let phases = angles.reshape::<shape![Batch, 1]>() * frequencies;
    phases.sin().cat::<1, _>(&phases.cos()).into()
}

pub fn loss(model: &Unet, images: &Images, rng: &mut Rng) -> Tensor<shape![]> {
    let angles = Angles::uniform_sized(sizes![images.size::<0>(), 1, 1, 1], rng) * FRAC_PI_2;
    let noise = Images::normal_sized(images.sizes(), rng);
    let noisy = images * angles.cos() + &noise * angles.sin();
    let velocity = noise * angles.cos() - images * angles.sin();
    mse_loss(&model.forward(&noisy, &embedding(&angles)), &velocity)
}

/// Turns noise back into images, a small angle at a time. That is DDIM.
pub fn sample(model: &Unet, count: usize, steps: usize, rng: &mut Rng) -> Result<Images> {
    let count = Batch::size(count);
    let mut images = Images::normal_sized(sizes![count, Size::fixed(), Size::fixed(), Size::fixed()], rng);
    let turn = FRAC_PI_2 / steps as f32;
    for left in (1..=steps).rev() {
        let angles = Angles::full_sized(sizes![count, 1, 1, 1], turn * left as f32);
        let velocity = model.forward(&images, &embedding(&angles));
        images = images * turn.cos() - velocity * turn.sin();
        images.eval()?;
    }
    Ok(images)
}
