use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(model: &(Linear<784, 128>, Relu, Linear<256, 10>), x: &Tensor<shape![Batch, 784]>) {
    model.forward(x);
}

fn main() {}
