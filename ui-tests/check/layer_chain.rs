use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(first: &Linear<784, 128>, second: &Linear<256, 10>, x: &Tensor<shape![Batch, 784]>) {
    second.forward(&first.forward(x).relu());
}

fn main() {}
