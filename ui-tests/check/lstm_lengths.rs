use shapewise::nn::Lstm;
use shapewise::prelude::*;

pub fn mistake(lstm: &Lstm<Const<8>, Const<16>>, x: &Tensor<shape![2, 5, 8]>, lengths: &Tensor<shape![5], u32>) {
    lstm.run(x, None, Some(lengths));
}

fn main() {}
