use shapewise::prelude::*;

fn main() {
    Tensor::<shape![2, 6]>::zeros().reshape::<shape![5, 2]>();
}
