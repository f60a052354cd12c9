use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![10]>) {
    x.flatten();
}

fn main() {}
