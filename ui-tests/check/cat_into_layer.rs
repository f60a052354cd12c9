use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(layer: &Linear<13, 4>, state: &Tensor<shape![Batch, 8]>, action: &Tensor<shape![Batch, 4]>) {
    layer.forward(&state.cat::<1, _>(action));
}

fn main() {}
