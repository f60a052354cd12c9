use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2, 3]>, b: &Tensor<shape![2, 4]>) {
    a.cat::<0, _>(b);
}

fn main() {}
