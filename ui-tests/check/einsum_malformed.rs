use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2, 3]>) {
    einsum!("ij-i", a);
}

fn main() {}
