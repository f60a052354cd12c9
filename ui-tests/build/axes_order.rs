use shapewise::prelude::*;

fn main() {
    Tensor::<shape![2, 3, 4]>::zeros().sum_over::<axes![1, 0]>();
}
