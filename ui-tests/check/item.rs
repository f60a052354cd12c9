use shapewise::prelude::*;

pub fn mistake(losses: &Tensor<shape![32]>) {
    let _ = losses.item();
}

fn main() {}
