use shapewise::prelude::*;

pub fn mistake<B: Dim>(layer: &Linear<16, 4>, x: &Tensor<shape![B, 30]>) {
    layer.forward(&x.chunk::<-1, 2>()[0]);
}

fn main() {}
