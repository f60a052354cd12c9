use shapewise::prelude::*;

pub fn mistake(weight: &mut Param<shape![4]>, value: &Tensor<shape![4]>) {
    let _ = weight.set(&value.unsqueeze::<0>());
}

fn main() {}
