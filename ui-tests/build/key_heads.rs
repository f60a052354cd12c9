use shapewise::prelude::*;

fn main() {
    let (q, k) = (Tensor::<shape![6, 5, 8]>::zeros(), Tensor::<shape![4, 5, 8]>::zeros());
    q.attention(&k, &k);
}
