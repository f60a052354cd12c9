use shapewise::prelude::*;

pub fn mistake<P: Shape>(prediction: &Tensor<P>, target: &Tensor<shape![..P, 1]>) {
    mse_loss(prediction, target);
}

fn main() {}
