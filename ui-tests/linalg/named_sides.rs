use shapewise::prelude::*;

dim!(Rows, Columns);

pub fn mistake(a: &Tensor<shape![8, Rows, Columns]>) {
    a.eigh();
}

fn main() {}
