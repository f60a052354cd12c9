use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(x: &Tensor<shape![Batch, 128]>, w: &Tensor<shape![64, 10]>) {
    x.matmul(w);
}

fn main() {}
