use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2000]>, b: &Tensor<shape![3]>) {
    a.cat::<0, _>(b).simplify();
}

fn main() {}
