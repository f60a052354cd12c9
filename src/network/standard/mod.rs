//! The built-in components, registered through the calls that users have.

mod layers;
mod ops;

use serde::Deserialize;

use super::{LossPlugin, OptimizerPlugin, Registry};
use crate::error::Result;
use crate::nn;
use crate::optim::{AdamRule, SgdRule};
use crate::tensor::{DynTensor, Tensor};

pub(super) fn add_all(registry: &mut Registry) -> Result<()> {
    ops::add_all(&mut registry.ops)?;
    layers::add_all(&mut registry.layers)?;

    let losses: [(_, fn(&DynTensor, &DynTensor) -> Tensor<()>); 5] = [
        ("mse", nn::mse_loss),
        ("l1", nn::l1_loss),
        ("binary_cross_entropy", nn::binary_cross_entropy),
        ("binary_cross_entropy_with_logits", nn::binary_cross_entropy_with_logits),
        ("kl_div", nn::kl_div_loss),
    ];
    losses.into_iter().try_for_each(|(name, loss)| registry.losses.add(name, LossPlugin::new(loss)))?;
    registry
        .losses
        .add("nll", LossPlugin::new(|x: &DynTensor, labels: &DynTensor<i64>| nn::nll_loss(x, labels)))?;
    registry.losses.add("huber", LossPlugin::with_settings(huber))?;
    registry.losses.add("cross_entropy", LossPlugin::with_settings(cross_entropy))?;

    registry.optimizers.add("sgd", OptimizerPlugin::new(Ok::<SgdRule, _>))?;
    registry.optimizers.add("adam", OptimizerPlugin::new(Ok::<AdamRule<false>, _>))?;
    registry.optimizers.add("adamw", OptimizerPlugin::new(Ok::<AdamRule<true>, _>))
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Huber {
    delta: Option<f64>,
}

fn huber(Huber { delta }: Huber) -> LossPlugin {
    LossPlugin::new(move |x: &DynTensor, target: &DynTensor| nn::huber_loss(x, target, delta.unwrap_or(1.0)))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CrossEntropy {
    label_smoothing: f64,
    ignore_index: Option<i64>,
}

fn cross_entropy(settings: CrossEntropy) -> LossPlugin {
    let smoothed = nn::CrossEntropy::new().label_smoothing(settings.label_smoothing);
    let options = settings.ignore_index.into_iter().fold(smoothed, nn::CrossEntropy::ignore_index);
    LossPlugin::new(move |logits: &DynTensor, labels: &DynTensor<i64>| options.loss(logits, labels))
}
