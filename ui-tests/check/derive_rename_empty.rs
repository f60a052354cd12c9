use shapewise::prelude::*;

#[derive(Module)]
pub struct Net(#[module(rename = "")] pub Linear<4, 4>);

fn main() {}
