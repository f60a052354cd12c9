use shapewise::prelude::*;

fn main() {
    MaxPool2d::<4>.forward(&Tensor::<shape![2, 3, 8]>::zeros());
}
