//! `scan`, whose body is a plan of its own, and the CTC loss, which is built on it.

use shapewise::prelude::*;

use crate::check::{Check, Output, normal, with_gradients};

pub fn all() -> Vec<Check> {
    vec![
        Check::new("scan", recurrence),
        Check::new("nested_scan", nested),
        Check::new("scan_in_bf16", mixed),
        Check::new("ctc_loss", ctc),
    ]
}

/// With a library's products, a check of indices and random numbers, on slices that are not aligned to a vector.
fn recurrence(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[7, 3, 5], 1, device)?, normal(&[3, 5], 2, device)?, normal(&[5, 5], 3, device)?];
    let ids = DynTensor::from_vec((0..21u32).map(|at| at * at % 5).collect(), [7, 3])?.to_device(device)?;
    Output::all(&with_gradients(inputs, |[xs, first, weights]| {
        let (last, states) = scan(first, (xs, &ids), |state, (x, ids)| {
            let noise = DynTensor::<f32>::uniform_sized(x.sizes(), &mut Rng::new(4));
            let next = (state.matmul(weights) * 0.3 + x * noise + weights.gather_rows(ids)).tanh();
            (next.clone(), next)
        });
        states + last
    }))
}

fn nested(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[4, 3, 8], 1, device)?, normal(&[8], 2, device)?];
    Output::all(&with_gradients(inputs, |[xs, first]| {
        let outer =
            scan(first, xs, |state, rows| scan(state, rows, |state, x| ((state * x).sin(), state + x)));
        outer.1 + outer.0
    }))
}

/// The weights are cast before the loop.
fn mixed(device: Device) -> Result<Vec<Output>> {
    let device = device.with_mixed_precision();
    let mut layer = Linear::<32, 32>::new(&mut Rng::new(0));
    layer.to_device(device)?;
    let xs = normal::<f32>(&[3, 16, 32], 1, device)?.typed::<shape![3, 16, 32]>()?;
    let last = |layer: &Linear<32, 32>| {
        scan(xs.at::<0>(0), &xs, |state, x| ((layer.forward(state) + x).tanh(), ())).0
    };
    let (_, grads) = value_and_grad(&layer, |layer| last(layer).square().sum_all());
    let mut tensors = vec![last(&layer).into_dyn()];
    tensors.extend(layer.parameters().iter().filter_map(|(_, param)| grads.get(param)));
    Ok(Output::all(&tensors)?.into_iter().map(|output| output.within(2e-2)).collect())
}

/// With repeated labels, an empty target and one that cannot be aligned.
fn ctc(device: Device) -> Result<Vec<Output>> {
    let indices = |values: &[i64], sizes: &[usize]| DynTensor::from_slice(values, sizes)?.to_device(device);
    let targets = indices(&[1, 1, 4, 2, 3, -1, -1, -1, -1, 2, 2, 2], &[4, 3])?;
    let (input_lengths, target_lengths) = (indices(&[8, 5, 3, 4], &[4])?, indices(&[3, 2, 0, 3], &[4])?);
    Output::all(&with_gradients([normal(&[4, 8, 5], 1, device)?], |[logits]| {
        let log_probabilities = logits.log_softmax::<-1>();
        Ctc::new().zero_infinity().unreduced(&log_probabilities, &targets, &input_lengths, &target_lengths)
    }))
}
