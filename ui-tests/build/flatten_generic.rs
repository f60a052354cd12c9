use shapewise::prelude::*;

fn main() {
    fn logits<C: Dim>(x: &Tensor<shape![2, C, 4, 4]>) {
        Linear::<100, 3>::new(&mut Rng::new(0)).forward(&x.flatten());
    }
    logits(&Tensor::<shape![2, 5, 4, 4]>::zeros());
}
