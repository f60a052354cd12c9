use shapewise::prelude::*;

pub fn mistake(logits: &Tensor<shape![5, 10]>, labels: &Tensor<shape![5], u32>, weights: &Tensor<shape![5]>) {
    CrossEntropy::new().weighted_loss(logits, labels, weights);
}

fn main() {}
