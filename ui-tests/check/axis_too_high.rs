use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    x.sum::<2>();
}

fn main() {}
