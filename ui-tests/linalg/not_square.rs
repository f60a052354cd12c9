use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![3, 4]>) {
    a.cholesky();
}

fn main() {}
