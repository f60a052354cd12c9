use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    x.softmax::<-3>();
}

fn main() {}
