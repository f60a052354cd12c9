use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(conv: &Conv2d<3, 16, 3>, x: &Tensor<shape![Batch, 1, 8, 8]>) {
    conv.forward(x);
}

fn main() {}
