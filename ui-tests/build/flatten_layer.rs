use shapewise::prelude::*;

fn main() {
    Flatten::<Const<100>>::new().forward(&Tensor::<shape![2, 8, 4, 4]>::zeros());
}
