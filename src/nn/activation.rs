//! Activations as layers, for use in sequences.

use crate::shape::{At, Shape};
use crate::{Float, Forward, Module, Tensor};

macro_rules! activations {
    ($($layer:ident: $bound:path = $method:ident $(($axis:literal))?;)*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($method), "`] as a layer", $(", along the axis ", stringify!($axis),)? ".")]
        #[derive(Module, Clone, Copy, Debug, Default)]
        pub struct $layer;

        impl<S: $bound, T: Float> Forward<Tensor<S, T>> for $layer {
            type Output = Tensor<S, T>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S, T>) -> Tensor<S, T> {
                x.$method$(::<{ $axis }>)?()
            }
        }
    )*};
}

activations! {
    Relu: Shape = relu;
    Gelu: Shape = gelu;
    GeluTanh: Shape = gelu_tanh;
    Silu: Shape = silu;
    Sigmoid: Shape = sigmoid;
    Tanh: Shape = tanh;
    Softplus: Shape = softplus;
    Softmax: At<-1> = softmax(-1);
    LogSoftmax: At<-1> = log_softmax(-1);
}
