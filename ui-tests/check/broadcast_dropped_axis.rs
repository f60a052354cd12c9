use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![4, 6]>) {
    let _ = x / x.sum::<-1>();
}

fn main() {}
