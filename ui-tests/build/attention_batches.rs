use shapewise::prelude::*;

dim!(Texts, Images);

fn main() {
    let q = Tensor::<_>::zeros_sized(sizes![Texts::size(4), 5, 8]);
    let k = Tensor::<_>::zeros_sized(sizes![Images::size(2), 5, 8]);
    q.attention(&k, &k);
}
