use shapewise::prelude::*;

fn main() {
    Tensor::<shape![10]>::zeros().split::<0, Const<4>, Const<5>>();
}
