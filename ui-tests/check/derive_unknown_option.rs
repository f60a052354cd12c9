use shapewise::prelude::*;

#[derive(Module)]
pub struct Net {
    #[module(ignore)]
    pub depth: usize,
}

pub fn count(net: &Net) -> usize {
    net.parameter_count()
}

fn main() {}
