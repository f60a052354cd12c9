use shapewise::prelude::*;

dim!(Batch);

fn main() {
    Tensor::<shape![Batch, 784]>::zeros();
}
