use shapewise::prelude::*;

fn main() {
    Tensor::<shape![3, 28, 28]>::zeros().random_crop::<40, 28, 4>(Border::Zeros, &mut Rng::new(0));
}
