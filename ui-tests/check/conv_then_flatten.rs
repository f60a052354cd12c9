use shapewise::prelude::*;

pub fn mistake<B: Dim>(conv: &Conv2d<1, 32, 3>, layer: &Linear<6272, 10>, x: &Tensor<shape![B, 1, 28, 28]>) {
    layer.forward(&conv.forward(x).max_pool2d::<2, 2, 0>().flatten());
}

fn main() {}
