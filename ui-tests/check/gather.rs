use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![4, 10]>, index: &Tensor<shape![5, 1], u32>) {
    x.gather::<1, _>(index);
}

fn main() {}
