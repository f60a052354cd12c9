use shapewise::prelude::*;

dim!(pub Heads, pub KeyHeads, pub Width);

pub fn mistake(norm: &RmsNorm<Width>, keys: &Tensor<shape![5, Prod<KeyHeads, Width>]>, heads: Size<Heads>) {
    norm.forward(&keys.split_heads_sized(heads));
}

fn main() {}
