use shapewise::prelude::*;

pub fn mistake(decoder: &Decoder<Const<192>, Const<6>, Const<768>>, x: &Tensor<shape![8, 128]>) {
    decoder.forward(x);
}

fn main() {}
