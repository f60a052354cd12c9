//! The linear layer, the embedding, dropout, and the layers that only rearrange or apply an op.

use super::support::{Positive, add_each, finished, plugin, settings, size};
use crate::error::Result;
use crate::network::limits::check_example;
use crate::network::{LayerPlugin, OpPlugin, Table};
use crate::nn::{Dense, Dropout, Embedding, Flatten, Init};
use crate::shape::{Dim, Dyn, Sizes};
use crate::tensor::{DynTensor, raw};
use crate::{Forward, Module};

/// A layer without parameters, whose settings are all there is to it.
#[derive(Module)]
struct Plain<C>(#[module(skip)] C);

settings! {
    LinearSettings { inputs: Option<usize>, outputs: Positive, bias: Option<bool>, init: Option<Init> }
    DropoutSettings { rate: f64 }
    EmbeddingSettings { ids: Positive, width: Positive }
    ReshapeSettings { sizes: Vec<usize> }
    OpSettings { name: String }
}

fn reshape(Plain(ReshapeSettings { sizes }): &Plain<ReshapeSettings>, x: &DynTensor) -> DynTensor {
    x.reshape_sized(Sizes::any([&[x.size::<0>().get()], &sizes[..]].concat()))
}

fn apply(Plain(op): &Plain<OpPlugin>, x: &DynTensor) -> DynTensor {
    op.forward(&[x]).unwrap_or_else(|error| DynTensor::checked(raw::fail("the op does not fit", error)))
}

pub(super) fn add_all(layers: &mut Table<LayerPlugin>) -> Result<()> {
    let all = vec![
        (
            "linear",
            plugin(|it: LinearSettings, at| {
                let inputs = Dyn::size(it.inputs.unwrap_or(at.features()?));
                finished!(Dense::new_sized(inputs, size(it.outputs), at.rng), it, at)
            }),
        ),
        ("flatten", plugin(|(), _| Ok(Flatten::<Dyn>::new()))),
        (
            "reshape",
            LayerPlugin::new(|it: ReshapeSettings, _| check_example(&it.sizes).map(|()| Plain(it)), reshape),
        ),
        ("dropout", plugin(|it: DropoutSettings, at| Ok(Dropout::new(it.rate, at.rng)))),
        (
            "embedding",
            LayerPlugin::new(
                |it: EmbeddingSettings, at| Ok(Embedding::new_sized(size(it.ids), size(it.width), at.rng)),
                |layer, ids: &DynTensor<i64>| layer.forward(ids),
            ),
        ),
        (
            "op",
            LayerPlugin::new(
                |it: OpSettings, at| {
                    at.features().and_then(|_| at.registry.ops.get(&it.name)).cloned().map(Plain)
                },
                apply,
            ),
        ),
    ];
    add_each(layers, all)
}
