use shapewise::prelude::*;

dim!(pub Batch, pub Height, pub Width);

pub fn mistake(conv: &Conv2d<3, 3, 3, 1, 0>, x: &Tensor<shape![Batch, 3, Height, Width]>) {
    let _ = x + conv.forward(x);
}

fn main() {}
