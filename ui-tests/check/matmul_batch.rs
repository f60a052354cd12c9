use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![8, 2, 3]>, b: &Tensor<shape![9, 3, 4]>) {
    a.matmul(b);
}

fn main() {}
