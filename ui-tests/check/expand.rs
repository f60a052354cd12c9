use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    x.expand::<shape![4, 3]>();
}

fn main() {}
