use shapewise::prelude::*;

pub fn mistake(a: &Tensor<shape![2, 3]>) {
    einsum!("ij->ik", a);
}

fn main() {}
