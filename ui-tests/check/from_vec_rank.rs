use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(pixels: Vec<f32>) {
    let _ = Tensor::<shape![Batch, 784]>::from_vec(pixels, [32]);
}

fn main() {}
