use shapewise::prelude::*;

dim!(Batch);

fn main() {
    let images = Tensor::<shape![Batch, 1, 6, 6]>::zeros_sized(sizes![Batch::size(2), 1, 6, 6]);
    let features = images.conv2d(&Tensor::<shape![8, 1, 3, 3]>::zeros(), Window::<1>);
    Linear::<200, 10>::new(&mut Rng::new(0)).forward(&features.flatten());
}
