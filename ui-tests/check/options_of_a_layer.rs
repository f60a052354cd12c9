use shapewise::AttentionOptions;
use shapewise::nn::SelfAttention;
use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(attention: &SelfAttention<Const<32>, Const<4>>, x: &Tensor<shape![Batch, Seq, 32]>, mask: &Tensor<shape![Batch, Seq, Seq], bool>) {
    attention.forward_with(x, &AttentionOptions::new().mask(mask));
}

fn main() {}
