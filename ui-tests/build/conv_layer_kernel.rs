use shapewise::prelude::*;

fn main() {
    Conv2d::<3, 4, 14>::new(&mut Rng::new(0)).forward(&Tensor::<shape![2, 3, 8, 8]>::zeros());
}
