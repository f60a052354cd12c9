use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![192]>) {
    x.split_heads::<Const<6>>();
}

fn main() {}
