use shapewise::prelude::*;

pub fn mistake<B: Dim>(x: &Tensor<shape![B, 30]>, target: &Tensor<shape![B, 16]>) {
    mse_loss(&x.chunk::<-1, 2>()[0], target);
}

fn main() {}
