use shapewise::models::ResNet;
use shapewise::models::dims::{Batch, Height, Width};
use shapewise::prelude::*;

pub fn mistake(model: &ResNet, images: &Tensor<shape![Batch, Height, Width, 3]>) {
    model.forward(images);
}

fn main() {}
