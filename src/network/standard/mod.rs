//! The built-in components, registered through the calls that users have.

mod activations;
mod layers;
mod norms;
mod ops;
mod sequences;
mod support;
mod windows;

use serde::Deserialize;

use super::{LossPlugin, OptimizerPlugin, Registry};
use crate::error::Result;
use crate::nn;
use crate::optim::{AdamRule, MuonRule, RmsPropRule, SgdRule};
use crate::tensor::{DynTensor, Tensor};

pub(super) fn add_all(registry: &mut Registry) -> Result<()> {
    ops::add_all(&mut registry.ops)?;
    activations::add_all(&mut registry.layers)?;
    layers::add_all(&mut registry.layers)?;
    norms::add_all(&mut registry.layers)?;
    sequences::add_all(&mut registry.layers)?;
    windows::add_all(&mut registry.layers)?;

    let losses: [(_, fn(&DynTensor, &DynTensor) -> Tensor<()>); 4] = [
        ("mse", nn::mse_loss),
        ("l1", nn::l1_loss),
        ("binary_cross_entropy", nn::binary_cross_entropy),
        ("kl_div", nn::kl_div_loss),
    ];
    for (name, loss) in losses {
        registry.losses.add(name, LossPlugin::new(loss))?;
    }
    registry.losses.add("binary_cross_entropy_with_logits", LossPlugin::with_settings(binary_with_logits))?;
    registry
        .losses
        .add("nll", LossPlugin::new(|x: &DynTensor, labels: &DynTensor<i64>| nn::nll_loss(x, labels)))?;
    registry.losses.add("huber", LossPlugin::with_settings(huber))?;
    registry.losses.add("cross_entropy", LossPlugin::with_settings(cross_entropy))?;

    registry.optimizers.add("sgd", OptimizerPlugin::new(Ok::<SgdRule, _>))?;
    registry.optimizers.add("rmsprop", OptimizerPlugin::new(Ok::<RmsPropRule, _>))?;
    registry.optimizers.add("muon", OptimizerPlugin::new(Ok::<MuonRule, _>))?;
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
#[serde(deny_unknown_fields)]
struct BinaryWithLogits {
    positive_weight: Option<f32>,
}

fn binary_with_logits(settings: BinaryWithLogits) -> LossPlugin {
    LossPlugin::new(move |logits: &DynTensor, target: &DynTensor| match settings.positive_weight {
        Some(weight) => {
            nn::weighted_binary_cross_entropy_with_logits(logits, target, &Tensor::<()>::full(weight))
        }
        None => nn::binary_cross_entropy_with_logits(logits, target),
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct CrossEntropy {
    label_smoothing: f64,
    ignore_index: Option<i64>,
}

fn cross_entropy(settings: CrossEntropy) -> LossPlugin {
    let mut options = nn::CrossEntropy::new().label_smoothing(settings.label_smoothing);
    if let Some(label) = settings.ignore_index {
        options = options.ignore_index(label);
    }
    LossPlugin::new(move |logits: &DynTensor, labels: &DynTensor<i64>| options.loss(logits, labels))
}
