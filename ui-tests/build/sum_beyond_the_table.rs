use shapewise::prelude::*;

fn main() {
    let x = Tensor::<shape![2, 20, 53, 53]>::zeros();
    let _ = x.flatten() + Tensor::<shape![56181]>::zeros();
}
