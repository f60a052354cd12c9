use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![10, 32]>) {
    x.merge_heads();
}

fn main() {}
