use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![8, 8]>, w: &Tensor<shape![1, 1, 3, 3]>) {
    x.conv2d(w, Window::<1>);
}

fn main() {}
