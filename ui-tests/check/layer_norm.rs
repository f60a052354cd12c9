use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(norm: &LayerNorm<Const<192>>, x: &Tensor<shape![Batch, 768]>) {
    norm.forward(x);
}

fn main() {}
