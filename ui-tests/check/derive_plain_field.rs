use shapewise::prelude::*;

#[derive(Module)]
pub struct Net {
    layer: Linear<4, 4>,
    pub depth: usize,
}

fn main() {}
