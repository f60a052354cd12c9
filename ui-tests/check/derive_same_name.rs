use shapewise::prelude::*;

#[derive(Module)]
pub struct Net {
    pub head: Linear<4, 4>,
    #[module(rename = "head")]
    pub output: Linear<4, 4>,
}

fn main() {}
