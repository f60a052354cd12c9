use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 3]>) {
    rearrange!("b t d -> t b d", x);
}

fn main() {}
