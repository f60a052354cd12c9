use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(layer: &Linear<192, 192>, x: &Tensor<shape![Batch, 64]>) {
    layer.forward(x);
}

fn main() {}
