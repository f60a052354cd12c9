use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    rearrange!("b t -> b", x);
}

fn main() {}
