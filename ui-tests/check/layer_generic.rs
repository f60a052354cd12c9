use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake<A: Dim, B: Dim>(layer: &Dense<A, A>, x: &Tensor<shape![Batch, B]>) {
    layer.forward(x);
}

fn main() {}
