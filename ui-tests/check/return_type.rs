use shapewise::prelude::*;

pub fn logits(layer: &Linear<784, 128>, x: &Tensor<shape![784]>) -> Tensor<shape![10]> {
    layer.forward(x)
}

fn main() {}
