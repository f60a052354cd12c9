use shapewise::prelude::*;

pub fn mistake<H: Dim, K: Dim>(q: &Tensor<shape![H, 5, 8]>, k: &Tensor<shape![K, 5, 8]>) {
    q.attention(k, k);
}

fn main() {}
