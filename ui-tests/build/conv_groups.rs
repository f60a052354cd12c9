use shapewise::prelude::*;

fn main() {
    let x = Tensor::<shape![6, 9]>::zeros();
    x.grouped_conv1d(&Tensor::<shape![4, 2, 3]>::zeros(), Window::<1>, Const::<2>::size(2));
}
