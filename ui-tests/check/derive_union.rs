use shapewise::prelude::*;

#[derive(Module)]
pub union Net {
    pub bits: u32,
}

fn main() {}
