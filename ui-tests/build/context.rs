use shapewise::prelude::*;

fn main() {
    let positions = LearnedPositions::<Const<128>, Const<8>>::new(&mut Rng::new(0));
    positions.forward(&Tensor::<shape![200, 8]>::zeros());
}
