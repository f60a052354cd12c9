use shapewise::Resampling;
use shapewise::nn::DownConv2d;
use shapewise::prelude::*;

fn main() {
    let down = DownConv2d::<One, One>::new(&mut Rng::new(0));
    down.forward(&Tensor::<shape![1, 7, 8]>::zeros()).upsample2d(Resampling::Nearest);
}
