use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(conv: &Conv2d<8, 8, 3, 2, 1>, shortcut: &Conv2d<8, 8, 1>, x: &Tensor<shape![Batch, 8, 16, 16]>) {
    let _ = conv.forward(x) + shortcut.forward(x);
}

fn main() {}
