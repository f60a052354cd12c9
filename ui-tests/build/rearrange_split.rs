use shapewise::prelude::*;

fn main() {
    rearrange!("t (h d) -> h t d", &Tensor::<shape![2, 10]>::zeros(), h = 4);
}
