use shapewise::prelude::*;

pub const WIDTH: usize = 4;

pub fn mistake(_: &Tensor<shape![WIDTH]>) {}

fn main() {}
