use shapewise::prelude::*;

pub fn mistake(logits: &Tensor<shape![4, 10]>, labels: &Tensor<shape![4]>) {
    cross_entropy(logits, labels);
}

fn main() {}
