use shapewise::prelude::*;

dim!(Batch, Seq);

fn main() {
    let x = Tensor::<shape![Batch, Seq, 192]>::zeros_sized(sizes![Batch::size(2), Seq::size(5), 192]);
    x.reshape::<shape![Seq, Batch, 192]>();
}
