use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![7]>) {
    x.t();
}

fn main() {}
