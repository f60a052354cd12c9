use shapewise::prelude::*;

#[derive(Module)]
#[module(skip)]
pub struct Net(pub Linear<4, 4>);

fn main() {}
