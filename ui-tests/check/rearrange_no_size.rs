use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![2, 12]>) {
    rearrange!("t (h d) -> h t d", x);
}

fn main() {}
