//! Activations.

use super::support::{add_each, first_axis, plugin, settings};
use crate::error::Result;
use crate::network::{LayerPlugin, Table};
use crate::nn::*;

settings! {
    LeakyReluSettings { slope: Option<f64> }
    EluSettings { alpha: Option<f64> }
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = vec![
        ("relu", plugin(|(), _| Ok(Relu))),
        ("gelu", plugin(|(), _| Ok(Gelu))),
        ("gelu_tanh", plugin(|(), _| Ok(GeluTanh))),
        ("silu", plugin(|(), _| Ok(Silu))),
        ("sigmoid", plugin(|(), _| Ok(Sigmoid))),
        ("tanh", plugin(|(), _| Ok(Tanh))),
        ("softplus", plugin(|(), _| Ok(Softplus))),
        ("softmax", plugin(|(), at| at.features().map(|_| Softmax))),
        ("log_softmax", plugin(|(), at| at.features().map(|_| LogSoftmax))),
        ("relu6", plugin(|(), _| Ok(Relu6))),
        ("selu", plugin(|(), _| Ok(Selu))),
        ("mish", plugin(|(), _| Ok(Mish))),
        ("hardsigmoid", plugin(|(), _| Ok(Hardsigmoid))),
        ("hardswish", plugin(|(), _| Ok(Hardswish))),
        ("leaky_relu", plugin(|it: LeakyReluSettings, _| Ok(LeakyRelu(it.slope.unwrap_or(0.01))))),
        ("elu", plugin(|it: EluSettings, _| Ok(Elu(it.alpha.unwrap_or(1.0))))),
        ("prelu", plugin(|(), at| Ok(PRelu::new_sized(first_axis(at))))),
    ];
    add_each(layers, all)
}
