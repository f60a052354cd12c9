use shapewise::AttentionOptions;
use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

pub fn mistake(cache: &mut KvCache, q: &Tensor<shape![Batch, 4, Seq, 8]>, bias: &Tensor<shape![Batch, Seq, 64]>) {
    cache.attend_with(q, q, q, &AttentionOptions::new().bias(bias));
}

fn main() {}
