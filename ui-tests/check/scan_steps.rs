use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![3]>) {
    scan(x, 2.5f32, |carry, _| (carry.clone(), ()));
}

fn main() {}
