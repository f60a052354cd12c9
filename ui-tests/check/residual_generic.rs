use shapewise::prelude::*;

pub fn mistake<L: Dim>(conv: &Conv1d<3, 3, 3, 1, 1>, x: &Tensor<shape![3, L]>) {
    let _ = x + conv.forward(x);
}

fn main() {}
