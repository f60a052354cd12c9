use shapewise::prelude::*;

dim!(pub Batch);

pub fn mistake(layer: &CrossAttention<Const<8>, Const<2>>, x: &Tensor<shape![Batch, 5, 8]>, mask: &Tensor<shape![Batch, 6], bool>) {
    layer.forward_masked(x, x, mask);
}

fn main() {}
