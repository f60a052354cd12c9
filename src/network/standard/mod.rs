//! The built-in components, registered through the calls that users have.

mod layers;
mod ops;

use super::{LossPlugin, OptimizerPlugin, Registry};
use crate::error::Result;
use crate::nn;
use crate::optim::{AdamRule, SgdRule};
use crate::tensor::{DynTensor, Tensor};

pub(super) fn add_all(registry: &mut Registry) -> Result<()> {
    ops::add_all(&mut registry.ops)?;
    layers::add_all(&mut registry.layers)?;

    let losses: [(_, fn(&DynTensor, &DynTensor) -> Tensor<()>); 6] = [
        ("mse", nn::mse_loss),
        ("l1", nn::l1_loss),
        ("huber", |prediction, target| nn::huber_loss(prediction, target, 1.0)),
        ("binary_cross_entropy", nn::binary_cross_entropy),
        ("binary_cross_entropy_with_logits", nn::binary_cross_entropy_with_logits),
        ("kl_div", nn::kl_div_loss),
    ];
    let of_labels: [(_, fn(&DynTensor, &DynTensor<i64>) -> Tensor<()>); 2] =
        [("cross_entropy", nn::cross_entropy), ("nll", nn::nll_loss)];
    losses.into_iter().try_for_each(|(name, loss)| registry.losses.add(name, LossPlugin::new(loss)))?;
    of_labels.into_iter().try_for_each(|(name, loss)| registry.losses.add(name, LossPlugin::new(loss)))?;

    registry.optimizers.add("sgd", OptimizerPlugin::new(Ok::<SgdRule, _>))?;
    registry.optimizers.add("adam", OptimizerPlugin::new(Ok::<AdamRule<false>, _>))?;
    registry.optimizers.add("adamw", OptimizerPlugin::new(Ok::<AdamRule<true>, _>))
}
