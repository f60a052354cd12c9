use shapewise::prelude::*;

pub fn mistake<B: Dim>(a: &Tensor<shape![B, 8]>, b: &Tensor<shape![B, 4]>) -> Tensor<shape![B, 12]> {
    a.cat::<1, _>(b)
}

fn main() {}
