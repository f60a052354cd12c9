//! The fully connected layer.

use super::{Init, Matrix, Vector, init};
use crate::graph::Node;
use crate::shape::{Const, Dim, Project, Size, check};
use crate::tensor::raw::Raw;
use crate::{__require, Forward, Module, Param, Rng, Tensor, sizes};

/// `x W^T + b` on the last axis: `[.., I] -> [.., O]`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct Dense<I: Dim, O: Dim> {
    /// In PyTorch's layout.
    pub weight: Param<Matrix<O, I>>,
    /// `None` for a layer without one.
    pub bias: Option<Param<Vector<O>>>,
}

/// A [`Dense`] layer of constant sizes.
pub type Linear<const I: usize, const O: usize> = Dense<Const<I>, Const<O>>;

impl<I: Dim, O: Dim> Dense<I, O> {
    /// With weights and biases uniform within `1 / sqrt(I)` of 0, as in PyTorch.
    pub fn new(rng: &mut Rng) -> Self {
        __require!(check::constant("new", I::AXIS), check::constant("new", O::AXIS));
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(inputs: Size<I>, outputs: Size<O>, rng: &mut Rng) -> Self {
        let (weight, bias) = init::as_in_pytorch(sizes![outputs, inputs], outputs, rng);
        Self::from_params(weight, Some(bias))
    }

    /// The same layer with new weights from `init`, and a bias of 0.
    #[must_use]
    pub fn init(self, init: Init, rng: &mut Rng) -> Self {
        let (weight, bias) = init.renew(&self.weight, self.bias.as_ref(), rng);
        Self { weight, bias }
    }

    /// From parameters of one's own, which may be tied to others.
    pub fn from_params(weight: Param<Matrix<O, I>>, bias: Option<Param<Vector<O>>>) -> Self {
        Self { weight, bias }
    }

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl<S: Project<I>, I: Dim, O: Dim> Forward<Tensor<S>> for Dense<I, O> {
    type Output = Tensor<S::Projected<O>>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Self::Output {
        Tensor::wrap(affine(
            &x.raw,
            self.weight.tensor().t().raw,
            self.bias.as_ref().map(|bias| bias.tensor().raw),
        ))
    }
}

#[track_caller]
fn affine(x: &Raw, weight: Raw, bias: Option<Raw>) -> Node {
    x.has_features("Dense", weight.node.shape()[0]);
    let product = x.matmul(&weight);
    let Some(bias) = bias else { return product };
    if bias.node.shape()[0] != weight.node.shape()[1] {
        weight.misfit("Dense", &bias, "the bias must have one element an output");
    }
    product.add(bias.node)
}
