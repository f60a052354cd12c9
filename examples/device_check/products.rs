//! What mixed precision makes of linear layers: adapters, layers that share a product, and weights that are cast once.

use shapewise::prelude::*;

use crate::check::{Check, Output, normal};

/// A few roundings to bf16.
const ALLOWED: f64 = 2e-2;

type Layer = Dense<Dyn, Dyn>;

pub fn all() -> Vec<Check> {
    vec![
        // Rows, inputs and outputs that fill no tile, and enough rows for a gradient in two parts.
        Check::new("adapters", |device| adapters(device, 8, [531, 136, 200])),
        Check::new("adapters_of_rank_4", |device| adapters(device, 4, [130, 128, 136])),
        Check::new("adapters_of_rank_16", |device| adapters(device, 16, [130, 136, 128])),
        Check::new("stacked_layers", stacked_layers),
        Check::new("kept_casts", kept_casts),
        Check::new("gelu_epilogues", gelu_epilogues),
    ]
}

fn layers(inputs: usize, outputs: &[usize]) -> Vec<Layer> {
    let rng = &mut Rng::new(0);
    outputs.iter().map(|&outputs| Dense::new_sized(Dyn::size(inputs), Dyn::size(outputs), rng)).collect()
}

/// The results of layers that all read `x`, and the gradients of `x` and of each parameter that is trained.
fn both_passes(layers: Vec<Layer>, x: DynTensor) -> Result<Vec<Output>> {
    let model = (layers, Param::new(x));
    let results = |(layers, x): &(Vec<Layer>, Param<Any>)| {
        let x = x.tensor();
        Vec::from_iter(layers.iter().map(|layer| layer.forward(&x)))
    };
    let (_, mut grads) = value_and_grad(&model, |model| {
        let terms = results(model)
            .into_iter()
            .map(|y| (&y * DynTensor::<f32>::arange_sized(y.sizes()).cos()).sum_all());
        terms.reduce(|sum, term| sum + term).expect("there are layers")
    });
    grads.eval()?;
    let mut tensors = results(&model);
    tensors.extend(model.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    Ok(Output::all(&tensors)?.into_iter().map(|output| output.within(ALLOWED)).collect())
}

fn adapters(device: Device, rank: usize, [rows, inputs, outputs]: [usize; 3]) -> Result<Vec<Output>> {
    let (device, rng) = (device.with_mixed_precision(), &mut Rng::new(1));
    let mut layers = layers(inputs, &[outputs, 128]);
    layers[1].bias = None;
    // Each has its own scale.
    for (layer, alpha) in layers.iter_mut().zip([3.0, 20.0]) {
        Lora::new(rank).alpha(alpha).attach(layer, rng)?;
    }
    for (seed, (_, mut param)) in (0..).zip(layers.parameters()) {
        let sizes = param.tensor().sizes();
        param.set(&(normal::<f32>(sizes.as_ref(), seed, Device::cpu())? * 0.1))?;
    }
    layers.to_device(device)?;
    both_passes(layers, normal(&[rows, inputs], 20, device)?)
}

/// As queries, keys and values are. The keys have no bias.
fn stacked_layers(device: Device) -> Result<Vec<Output>> {
    let device = device.with_mixed_precision();
    let mut layers = layers(96, &[96, 72, 80]);
    layers[1].bias = None;
    layers.to_device(device)?;
    both_passes(layers, normal(&[2, 35, 96], 1, device)?)
}

/// Each weight in turn is replaced, and then overwritten in place by a step, after runs that have kept its cast.
fn kept_casts(device: Device) -> Result<Vec<Output>> {
    let device = device.with_mixed_precision();
    let mut layers = layers(80, &[80, 72, 1030]);
    layers.to_device(device)?;
    let x = normal::<f32>(&[66, 80], 1, device)?;
    let mut outputs = Vec::new();
    let mut run_thrice = |layers: &[Layer]| {
        for _ in 0..3 {
            let results = Vec::from_iter(layers.iter().map(|layer| layer.forward(&x)));
            outputs.extend(Output::all(&results)?.into_iter().map(|output| output.within(ALLOWED)));
        }
        Ok::<_, Error>(())
    };
    run_thrice(&layers)?;
    for at in 0..layers.len() {
        let negated = -layers[at].weight.tensor();
        layers[at].weight.set(&negated)?;
        drop(negated);
        run_thrice(&layers)?;
        let (_, grads) = value_and_grad(&layers[at], |layer| layer.weight.tensor().square().sum_all());
        Sgd::new(1.0).step(&mut layers[at], grads)?;
        run_thrice(&layers)?;
    }
    Ok(outputs)
}

/// GELU after a layer with a bias and after one without, in training and in inference. There a NaN must reach its row of the result.
fn gelu_epilogues(device: Device) -> Result<Vec<Output>> {
    let device = device.with_mixed_precision();
    let mut model = Vec::from_iter(
        [[72, 136], [136, 80], [80, 72]].into_iter().flat_map(|[inputs, outputs]| layers(inputs, &[outputs])),
    );
    model[1].bias = None;
    model.to_device(device)?;
    let forward = |model: &Vec<Layer>, x: &DynTensor| {
        let hidden = model[0].forward(x).gelu_tanh();
        model[2].forward(&model[1].forward(&hidden).gelu_tanh()) * 8.0
    };
    let x = normal::<f32>(&[2, 35, 72], 1, device)? * 4.0;
    let (loss, mut grads) = value_and_grad(&model, |model| forward(model, &x).square().mean_all() * 8.0);
    grads.eval()?;
    let mut values = x.to_vec()?;
    values[100] = f32::NAN;
    let with_nan = DynTensor::from_vec(values, x.sizes())?.to_device(device)?;
    let mut tensors = vec![loss.into_dyn(), forward(&model, &with_nan)];
    tensors.extend(model.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    tensors.iter().map(|tensor| Ok(Output::of(tensor)?.within(ALLOWED))).collect()
}
