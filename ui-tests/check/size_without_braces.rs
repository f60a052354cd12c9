use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![8]>) {
    const W: usize = 4;
    rearrange!("(y i) -> y i", x, i = W);
}

fn main() {}
