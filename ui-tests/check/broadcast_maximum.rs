use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![3]>, b: &Tensor<shape![4]>) {
    a.maximum(b);
}

fn main() {}
