//! Two classifiers, each a tuple of layers whose shapes the compiler checks.

use shapewise::prelude::*;

dim!(pub Batch);

pub const CLASSES: usize = 10;
pub type Images<T = f32> = Tensor<shape![Batch, 1, 28, 28], T>;
pub type Logits = Tensor<shape![Batch, 10]>;

pub trait Classifier: Module + Forward<Images, Output = Logits> {}
impl<M: Module + Forward<Images, Output = Logits>> Classifier for M {}

pub fn mlp(rng: &mut Rng) -> impl Classifier + use<> {
    (
        Flatten::<Const<784>>::new(),
        Linear::<784, 128>::new(rng).init(Init::HeNormal, rng),
        Relu,
        Linear::<128, 10>::new(rng).init(Init::HeNormal, rng),
    )
}

pub fn cnn(rng: &mut Rng) -> impl Classifier + use<> {
    (
        (
            Conv2d::<1, 16, 3, 1, 1>::new(rng).without_bias(),
            BatchNorm::<Const<16>>::new(),
            Relu,
            MaxPool2d::<2>,
        ),
        (
            Conv2d::<16, 32, 3, 1, 1>::new(rng).without_bias(),
            BatchNorm::<Const<32>>::new(),
            Relu,
            MaxPool2d::<2>,
        ),
        Flatten::<Const<1568>>::new(),
        Dropout::new(0.25, rng),
        Linear::<1568, 10>::new(rng),
    )
}
