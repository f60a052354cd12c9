use shapewise::prelude::*;

pub fn mistake(token: &Tensor<shape![1, 96]>, patches: &Tensor<shape![64, 96]>, positions: &Tensor<shape![64, 96]>) {
    let _ = token.cat::<0, _>(patches) + positions;
}

fn main() {}
