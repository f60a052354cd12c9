use shapewise::prelude::*;

dim!(Batch, Time);

pub fn mistake(
    log_probabilities: &Tensor<shape![Time, Batch, 30]>,
    targets: &Tensor<shape![Batch, 9], u32>,
    lengths: &Tensor<shape![Batch], u32>,
) {
    ctc_loss(log_probabilities, targets, lengths, lengths);
}

fn main() {}
