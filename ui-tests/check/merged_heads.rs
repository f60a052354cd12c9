use shapewise::prelude::*;

pub fn mistake<B: Dim, T: Dim>(out: &Linear<96, 8>, y: &Tensor<shape![B, 4, T, 32]>) {
    out.forward(&y.merge_heads());
}

fn main() {}
