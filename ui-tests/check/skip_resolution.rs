use shapewise::Resampling;
use shapewise::nn::DownConv2d;
use shapewise::prelude::*;

pub fn mistake<C: Dim, H: Dim, W: Dim>(down: &DownConv2d<C, C>, skip: &Tensor<shape![C, H, W]>) {
    let below = down.forward(&down.forward(skip));
    below.upsample2d(Resampling::Nearest).cat::<0, _>(skip);
}

fn main() {}
