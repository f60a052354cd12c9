use shapewise::AttentionOptions;
use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(q: &Tensor<shape![Batch, 4, Seq, 8]>, ids: &Tensor<shape![Seq, Batch], u32>) {
    q.attention_with(q, q, &AttentionOptions::new().documents(ids));
}

fn main() {}
