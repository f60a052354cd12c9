use shapewise::prelude::*;

dim!(pub Batch, pub Seq);

fn main() {
    let x = Tensor::<_>::zeros_sized(sizes![Batch::size(2), Seq::size(5), 2]);
    x.respell::<shape![Seq, Batch, 2]>();
}
