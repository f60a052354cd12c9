use shapewise::prelude::*;

fn main() {
    Tensor::<shape![10]>::zeros().slice::<0, 4, 12, 2>();
}
