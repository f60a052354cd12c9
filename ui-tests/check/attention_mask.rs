use shapewise::prelude::*;

pub fn mistake(q: &Tensor<shape![5, 8]>, k: &Tensor<shape![7, 8]>, mask: &Tensor<shape![7, 5], bool>) {
    q.masked_attention(k, k, mask);
}

fn main() {}
