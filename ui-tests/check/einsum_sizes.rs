use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2, 3]>, b: &Tensor<shape![4, 5]>) {
    einsum!("ij,jk->ik", a, b);
}

fn main() {}
