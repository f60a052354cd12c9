use shapewise::prelude::*;

#[derive(Module)]
pub struct Net(#[module(rename = head)] pub Linear<4, 4>);

fn main() {}
