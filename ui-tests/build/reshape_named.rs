use shapewise::prelude::*;

dim!(Batch);

fn main() {
    let x = Tensor::<shape![Batch, 784]>::zeros_sized(sizes![Batch::size(2), 784]);
    x.reshape::<shape![Batch, 28, 27]>();
}
