use shapewise::nn::Lstm;
use shapewise::prelude::*;

pub fn mistake(lstm: &Lstm<Const<8>, Const<16>>, x: &Tensor<shape![2, 8, 5]>) {
    lstm.forward(x);
}

fn main() {}
