use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3, 4]>) {
    x.permute::<axes![0, 1, 1]>();
}

fn main() {}
