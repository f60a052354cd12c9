use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    x.squeeze::<0>();
}

fn main() {}
