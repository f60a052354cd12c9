use shapewise::prelude::*;

fn main() {
    let (q, k) = (Tensor::<shape![2, 8, 5, 4]>::zeros(), Tensor::<shape![2, 5, 4]>::zeros());
    q.attention(&k, &k);
}
