use shapewise::prelude::*;

fn main() {
    let x = Tensor::<shape![2, 20, 53, 53]>::zeros();
    Linear::<56181, 2>::new(&mut Rng::new(0)).forward(&x.flatten());
}
