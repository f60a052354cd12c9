//! The fully connected layer.

use super::{Init, Matrix, Vector, init};
use crate::error::Result;
use crate::graph::Node;
use crate::module::{AdapterSlot, Item};
use crate::shape::{Any, Const, Dim, Project, Size, check};
use crate::tensor::raw::Raw;
use crate::{Forward, Module, Param, Rng, Tensor, Visitor, sizes};

/// `x W^T + b` on the last axis: `[.., I] -> [.., O]`.
#[derive(Debug)]
pub struct Dense<I: Dim, O: Dim> {
    /// In PyTorch's layout. Once a tied layer has been [untied](super::Lora::merge), this is still the tied handle, and
    /// [`parameters`](Module::parameters) has the layer's own weights.
    pub weight: Param<Matrix<O, I>>,
    /// `None` for a layer without one.
    pub bias: Option<Param<Vector<O>>>,
    adapter: AdapterSlot,
}

impl<I: Dim, O: Dim> Dense<I, O> {
    /// The same layer, with the number of its outputs no longer in its type.
    pub(super) fn with_dyn_outputs(self) -> Dense<I, crate::shape::Dyn> {
        Dense { weight: self.weight.retyped(), bias: self.bias.map(Param::retyped), adapter: self.adapter }
    }
}

impl<I: Dim, O: Dim> Clone for Dense<I, O> {
    fn clone(&self) -> Self {
        let weight = self.untied().as_ref().unwrap_or(&self.weight).clone();
        Self { weight, bias: self.bias.clone(), adapter: self.adapter.clone() }
    }
}

#[diagnostic::do_not_recommend]
impl<I: Dim, O: Dim> Module for Dense<I, O> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let untied = self.untied();
        let weight = untied.as_ref().unwrap_or(&self.weight);
        visitor.item(Item::Linear(weight.slot(), &self.adapter));
        visitor.child("weight", weight);
        visitor.child("bias", &self.bias);
        self.adapter.visit(visitor);
    }
}

/// A [`Dense`] layer of constant sizes.
pub type Linear<const I: usize, const O: usize> = Dense<Const<I>, Const<O>>;

impl<I: Dim, O: Dim> Dense<I, O> {
    /// With weights and biases uniform within `1 / sqrt(I)` of 0, as in PyTorch.
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::constant("new", I::AXIS), check::constant("new", O::AXIS)]) };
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
        Self { weight, bias, ..self }
    }

    /// From parameters of one's own, which may be tied to others.
    pub fn from_params(weight: Param<Matrix<O, I>>, bias: Option<Param<Vector<O>>>) -> Self {
        Self { weight, bias, adapter: AdapterSlot::default() }
    }

    /// The same layer with no bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    fn untied(&self) -> Option<Param<Matrix<O, I>>> {
        self.adapter.untied_from(self.weight.slot()).map(Param::of_slot)
    }
}

impl<S: Project<I>, I: Dim, O: Dim> Forward<Tensor<S>> for Dense<I, O> {
    type Output = Tensor<S::Projected<O>>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Self::Output {
        const { check::require([check::features(I::SIZE, S::AXES)]) };
        let field = self.weight.erased();
        let weight = self.adapter.untied_from(field.slot()).map_or(field, Param::of_slot);
        let bias = self.bias.as_ref().map(Param::tensor);
        Tensor::checked(affine(&x.raw, &weight, bias.map(|bias| bias.raw), &self.adapter))
    }
}

#[track_caller]
fn affine(x: &Raw, weight: &Param<Any>, bias: Option<Raw>, adapter: &AdapterSlot) -> Result<Node> {
    let shape = weight.slot().shape();
    x.has_features("Dense", shape[1])?;
    // First, so that adding it can be the epilogue of the large product.
    let correction = adapter.correction(&x.node);
    let mut product = weight.project(&x.node);
    if let Some(correction) = correction {
        product = product.add(correction);
    }
    let Some(bias) = bias else { return Ok(product) };
    bias.require(
        "Dense",
        check::equal(Some(shape[0]), Some(bias.node.len()), "there are # outputs, but # biases"),
    )?;
    Ok(product.add(bias.node))
}
