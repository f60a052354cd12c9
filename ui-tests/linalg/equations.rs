use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![3, 3]>, b: &Tensor<shape![4, 2]>) {
    a.solve(b);
}

fn main() {}
