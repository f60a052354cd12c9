use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(conv: &Conv2d<32, 32, 3, 1, 0>, x: &Tensor<shape![Batch, 32, 16, 16]>) {
    let _ = x + conv.forward(x);
}

fn main() {}
