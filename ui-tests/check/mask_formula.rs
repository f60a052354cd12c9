use shapewise::prelude::*;

pub fn mistake(class: &Tensor<shape![5, 8]>, patches: &Tensor<shape![256, 8]>, mask: &Tensor<shape![257], bool>) {
    let x = class.cat::<0, _>(patches);
    x.masked_attention(&x, &x, mask);
}

fn main() {}
