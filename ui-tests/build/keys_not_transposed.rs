use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

fn main() {
    let q = Tensor::<_>::zeros_sized(sizes![Batch::size(2), Seq::size(2), 8]);
    let k = q.transpose::<0, 1>();
    q.attention(&k, &k);
}
