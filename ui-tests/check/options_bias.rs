use shapewise::AttentionOptions;
use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(q: &Tensor<shape![Batch, 4, Seq, 8]>, bias: &Tensor<shape![8, Seq, Seq]>) {
    q.attention_with(q, q, &AttentionOptions::new().bias(bias));
}

fn main() {}
