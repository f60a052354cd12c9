use shapewise::prelude::*;

#[derive(Module)]
pub struct Net(#[module(skip, rename = "head")] pub Linear<4, 4>);

fn main() {}
