use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(prediction: &Tensor<shape![Batch, 1]>, target: &Tensor<shape![Batch]>) {
    mse_loss(prediction, target);
}

fn main() {}
