use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![5]>, mask: &Tensor<shape![2, 5], bool>) {
    x.masked_fill(mask, 0.0);
}

fn main() {}
