use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(head: &Linear<16, 1>, x: &Tensor<shape![Batch, 16]>, target: &Tensor<shape![Batch]>) {
    let _ = head.forward(x) - target;
}

fn main() {}
