use shapewise::prelude::*;

fn main() {
    Tensor::<shape![2, 3]>::zeros().rename::<1, Const<4>>();
}
