//! Norms.

use super::support::{Positive, add_each, first_axis, plugin, settings, size, width};
use crate::error::{Error, Result};
use crate::network::{LayerContext, LayerPlugin, Table};
use crate::nn::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
use crate::shape::Dyn;

settings! {
    NormSettings { eps: Option<f64> }
    BatchNormSettings { eps: Option<f64>, momentum: Option<f64> }
    GroupNormSettings { groups: Positive, eps: Option<f64> }
    InstanceNormSettings { eps: Option<f64>, affine: Option<bool> }
}

fn eps(eps: Option<f64>) -> Result<f64> {
    let eps = eps.unwrap_or(1e-5);
    Error::check_not_negative("eps", eps).map(|()| eps)
}

fn batch_norm(settings: BatchNormSettings, context: &mut LayerContext) -> Result<BatchNorm<Dyn>> {
    let mut norm = BatchNorm::new_sized(first_axis(context)).eps(eps(settings.eps)?);
    if let Some(momentum) = settings.momentum {
        norm = norm.momentum(momentum);
    }
    Ok(norm)
}

fn group_norm(settings: GroupNormSettings, context: &mut LayerContext) -> Result<GroupNorm<Dyn, Dyn>> {
    Ok(GroupNorm::new_sized(size(settings.groups), first_axis(context)).eps(eps(settings.eps)?))
}

fn instance_norm(settings: InstanceNormSettings, context: &mut LayerContext) -> Result<InstanceNorm<Dyn>> {
    let norm = InstanceNorm::new_sized(first_axis(context)).eps(eps(settings.eps)?);
    Ok(if settings.affine == Some(true) { norm.affine() } else { norm })
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = vec![
        ("layer_norm", plugin(|it: NormSettings, at| Ok(LayerNorm::new_sized(width(at)?).eps(eps(it.eps)?)))),
        ("rms_norm", plugin(|it: NormSettings, at| Ok(RmsNorm::new_sized(width(at)?).eps(eps(it.eps)?)))),
        ("batch_norm", plugin(batch_norm)),
        ("group_norm", plugin(group_norm)),
        ("instance_norm", plugin(instance_norm)),
    ];
    add_each(layers, all)
}
