use shapewise::prelude::*;

pub fn mistake(image: &Tensor<shape![28, 28]>, rng: &mut Rng) {
    image.random_horizontal_flip(0.5, rng);
}

fn main() {}
