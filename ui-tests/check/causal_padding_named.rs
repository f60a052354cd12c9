use shapewise::prelude::*;

dim!(pub Seq);

pub fn mistake(conv: &Conv1d<2, 2, 4>, x: &Tensor<shape![2, Seq]>) {
    let _ = x + conv.forward(&x.pad::<-1, 2, 0>(0.0));
}

fn main() {}
