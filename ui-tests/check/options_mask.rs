use shapewise::AttentionOptions;
use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(q: &Tensor<shape![Batch, 4, Seq, 8]>, mask: &Tensor<shape![Batch, Seq, Seq], bool>) {
    q.attention_with(q, q, &AttentionOptions::new().causal().mask(mask));
}

fn main() {}
