use shapewise::prelude::*;

pub fn mistake(q: &Tensor<shape![5, 8]>, k: &Tensor<shape![7, 8]>, v: &Tensor<shape![6, 8]>) {
    q.attention(k, v);
}

fn main() {}
