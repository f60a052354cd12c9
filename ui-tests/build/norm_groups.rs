use shapewise::nn::GroupNorm;
use shapewise::prelude::*;

fn main() {
    GroupNorm::<Const<5>, Const<32>>::new();
    GroupNorm::<Const<5>, Const<64>>::new();
    GroupNorm::<Const<5>, Const<128>>::new();
}
