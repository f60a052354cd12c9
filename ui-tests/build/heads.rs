use shapewise::prelude::*;

dim!(Seq);

fn main() {
    let x = Tensor::<shape![Seq, 100]>::zeros_sized(sizes![Seq::size(5), 100]);
    x.split_heads::<Const<6>>();
}
