//! Training a mixture of experts, and choosing the greatest few of a line.

use shapewise::prelude::*;

use crate::check::{Check, Output, normal, with_gradients};

/// For three products in a row, each of operands that are rounded to bf16.
const ALLOWED_IN_BF16: f64 = 1e-2;

pub fn all() -> Vec<Check> {
    vec![
        Check::new("trained_experts", |device| trained([90, 70, 20], Precision::F32, device, 3e-5)),
        Check::new("frozen_experts", |device| trained([40, 32, 32], Precision::Q8, device, 3e-5)),
        Check::new("experts_on_cores", |device| on_cores(device.with_mixed_precision())),
        Check::new("top_k", top_k),
    ]
}

/// Sizes that end within a second tile and within a step of the depth, quantized weights, and sizes that tensor cores cannot take.
fn on_cores(device: Device) -> Result<Vec<Output>> {
    let cases = [
        ([170, 136, 24], Precision::F32),
        ([40, 24, 136], Precision::F32),
        ([40, 32, 32], Precision::Q8),
        ([40, 20, 18], Precision::F32),
    ];
    let mut outputs = Vec::new();
    for (sizes, precision) in cases {
        outputs.extend(trained(sizes, precision, device, ALLOWED_IN_BF16)?);
    }
    Ok(outputs)
}

/// The result and all gradients, where most tokens choose the first expert and none the third. A router of five stays in f32,
/// so every device chooses alike.
fn trained(sizes: [usize; 3], precision: Precision, device: Device, allowed: f64) -> Result<Vec<Output>> {
    let [tokens, width, intermediate_size] = sizes;
    let [width, intermediate_size, experts] = [width, intermediate_size, 5].map(Dyn::size);
    let mut layer = MixtureOfExperts::new_sized(width, intermediate_size, experts, 2, &mut Rng::new(0));
    let favour: DynTensor = Tensor::from_vec(vec![0.025, 0.0, -0.3, 0.0, 0.0], [5, 1])?;
    layer.router.weight.set(&(layer.router.weight.tensor().into_dyn() * 0.3 + favour).typed()?)?;
    layer.set_precision(precision)?;
    layer.to_device(device)?;
    let x = normal::<f32>(&[tokens, width.get()], 1, device)? + 1.0;
    let (_, grads) = value_and_grad(&layer, |layer| {
        let (y, routing) = Routing::record(|| layer.forward(&x));
        y.square().sum_all() + routing.balance_loss()
    });
    let mut tensors = with_gradients([x], |[x]| layer.forward(x));
    tensors.extend(layer.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    Ok(Output::all(&tensors)?.into_iter().map(|output| output.within(allowed)).collect())
}

/// With ties and NaN: lines for a warp and for a block, more positions than either takes, and a strided axis of bf16.
fn top_k(device: Device) -> Result<Vec<Output>> {
    let mut positions = Vec::new();
    for [lines, len, wanted] in [[11, 70, 8], [2, 1100, 3], [3, 100, 40]] {
        let x = (normal::<f32>(&[lines, len], 0, device)? * 4.0).round();
        let x = x.masked_fill(&x.eq(9.0), f32::NAN);
        positions.push(x.topk_sized::<1, _>(Dyn::size(wanted)).1);
        positions.push(x.cast::<bf16>().topk_sized::<0, _>(Dyn::size(1)).1);
    }
    Output::all(&positions)
}
