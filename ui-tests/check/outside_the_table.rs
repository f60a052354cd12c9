use shapewise::prelude::*;

pub fn mistake(layer: &Linear<5004, 2>, a: &Tensor<shape![5001]>, b: &Tensor<shape![3]>) {
    layer.forward(&a.cat::<0, _>(b));
}

fn main() {}
