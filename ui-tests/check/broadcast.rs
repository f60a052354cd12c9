use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(x: &Tensor<shape![Batch, 10]>, bias: &Tensor<shape![12]>) {
    let _ = x + bias;
}

fn main() {}
