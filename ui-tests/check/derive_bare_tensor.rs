use shapewise::prelude::*;

#[derive(Module)]
pub struct Net {
    scale: Tensor<shape![4]>,
}

fn main() {}
