use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(logits: &Tensor<shape![Batch, Seq, 10]>, labels: &Tensor<shape![Batch], u32>) {
    cross_entropy(logits, labels);
}

fn main() {}
