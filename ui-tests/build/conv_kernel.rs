use shapewise::prelude::*;

fn main() {
    Tensor::<shape![1, 4, 4]>::zeros().conv2d(&Tensor::<shape![8, 1, 5, 5]>::zeros(), Window::<1>);
}
