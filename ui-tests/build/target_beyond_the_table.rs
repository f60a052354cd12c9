use shapewise::prelude::*;

fn main() {
    let x = Tensor::<shape![4, 20, 53, 53]>::zeros();
    mse_loss(&Tensor::<shape![4, 1]>::zeros(), &x.flatten());
}
