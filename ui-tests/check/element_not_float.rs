use shapewise::prelude::*;

pub fn mistake(ids: &Tensor<shape![3], u32>) {
    ids.exp();
}

fn main() {}
