use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(norm: &BatchNorm<Const<16>>, x: &Tensor<shape![Batch, 32, 8, 8]>) {
    norm.forward(x);
}

fn main() {}
