use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(x: &Tensor<shape![Batch, Seq, 192]>, y: &Tensor<shape![Seq, Batch, 192]>) {
    let _ = x + y;
}

fn main() {}
