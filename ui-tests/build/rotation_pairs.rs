use shapewise::prelude::*;

fn main() {
    Rotation::<Const<8>>::by_angles(&Tensor::<shape![5, 8]>::zeros(), Pairing::HalfSplit);
}
