use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(q: &Tensor<shape![Batch, 4, Seq, 8]>, mask: &Tensor<shape![Batch, Seq, Seq], bool>) {
    q.masked_attention(q, q, &mask.unsqueeze::<0>());
}

fn main() {}
