//! The residual connection that all blocks share.

use crate::graph::Node;
use crate::nn::Dropout;
use crate::shape::Shape;
use crate::{DynTensor, Forward, Tensor};

/// The residual connection around one layer of a block, with its norms and its dropout.
pub(super) struct Residual<'a, N> {
    pub norm: &'a N,
    /// Otherwise the norm follows the sum.
    pub is_pre_norm: bool,
    /// A sandwich norm, on the layer's output.
    pub out_norm: Option<&'a N>,
    /// A factor for each feature of that output.
    pub scale: Option<DynTensor>,
    pub dropout: Option<&'a Dropout>,
    /// It drops the output for whole sequences.
    pub drop_path: Option<&'a Dropout>,
}

// `input` and `add` are not one function with a closure, which would hide the user's line from a shape error.
impl<'a, N> Residual<'a, N> {
    /// With no more than a norm and dropout.
    pub fn new(norm: &'a N, is_pre_norm: bool, dropout: &'a Dropout) -> Self {
        Self { norm, is_pre_norm, out_norm: None, scale: None, dropout: Some(dropout), drop_path: None }
    }

    /// What the layer is given.
    #[track_caller]
    pub fn input<S: Shape>(&self, x: &Tensor<S>) -> Tensor<S>
    where
        N: Forward<Tensor<S>, Output = Tensor<S>>,
    {
        if self.is_pre_norm { self.norm.forward(x) } else { x.clone() }
    }

    /// `x` with the layer's `output` added.
    #[track_caller]
    pub fn add<S: Shape>(&self, x: &Tensor<S>, mut output: Tensor<S>) -> Tensor<S>
    where
        N: Forward<Tensor<S>, Output = Tensor<S>>,
    {
        if let Some(norm) = self.out_norm {
            output = norm.forward(&output);
        }
        if let Some(scale) = &self.scale {
            output = Tensor::wrap(output.node().mul(scale.node()));
        }
        if let Some(dropout) = self.dropout {
            output = dropout.forward(&output);
        }
        if let Some(drop_path) = self.drop_path {
            output = drop_sequences(drop_path, &output);
        }
        let sum = x + output;
        if self.is_pre_norm { sum } else { self.norm.forward(&sum) }
    }
}

/// Dropout with one choice for each sequence of `x`, which is `[.., length, features]`.
#[track_caller]
fn drop_sequences<S: Shape>(dropout: &Dropout, x: &Tensor<S>) -> Tensor<S> {
    let x = x.node();
    let mut sizes = x.shape().to_vec();
    sizes[x.rank().saturating_sub(2)..].fill(1);
    let ones = DynTensor::<f32>::wrap(Node::constant(1.0, &sizes, x.dtype()));
    Tensor::wrap(x.mul(dropout.forward(&ones).node()))
}
