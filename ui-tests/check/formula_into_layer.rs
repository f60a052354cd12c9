use shapewise::prelude::*;

pub fn mistake(layer: &Linear<12, 4>, state: &Tensor<shape![8]>, action: &Tensor<shape![4]>) {
    layer.forward(&state.cat::<0, _>(action));
}

fn main() {}
