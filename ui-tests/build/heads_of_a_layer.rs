use shapewise::prelude::*;

fn main() {
    Decoder::<Const<100>, Const<6>, Const<400>>::new(2, 0.1, &mut Rng::new(0));
}
