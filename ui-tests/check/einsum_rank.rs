use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2, 3]>, b: &Tensor<shape![3, 5]>) {
    einsum!("bij,jk->bik", a, b);
}

fn main() {}
