use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(gates: &Tensor<shape![Batch, 384]>, cell: &Tensor<shape![Batch, 128]>) {
    let [_, forget, _, _] = gates.chunk::<1, 4>();
    let _ = forget * cell;
}

fn main() {}
