use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(a: &Tensor<shape![Batch, 3]>, b: &Tensor<shape![Seq, 3]>) {
    shapewise::vmap((a, b), |(a, b)| a + b);
}

fn main() {}
