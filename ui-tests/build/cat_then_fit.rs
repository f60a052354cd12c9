use shapewise::prelude::*;

fn main() {
    let x = Tensor::<shape![2, 3]>::zeros();
    x.cat::<1, _>(&x).fit::<shape![2, 5]>();
}
