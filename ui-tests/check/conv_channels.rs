use shapewise::prelude::*;

pub fn mistake(x: &Tensor<shape![3, 8, 8]>, w: &Tensor<shape![16, 4, 3, 3]>) {
    x.conv2d(w, Window::<1>);
}

fn main() {}
