use shapewise::prelude::*;

dim!(pub Seq);

pub fn mistake(q: &Tensor<shape![Seq, 64]>, k: &Tensor<shape![Seq, 64]>) {
    q.matmul(k);
}

fn main() {}
