use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(gate: &Tensor<shape![Batch, 4]>, experts: &Tensor<shape![8, 16]>) {
    experts.gather_rows(&gate.argmax_idx::<1>());
}

fn main() {}
