//! Loops that are bound by memory, at the smallest sizes that take each of their routes.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::check::{Check, Output, normal, with_gradients};

pub fn all() -> Vec<Check> {
    vec![
        Check::new("norm_in_small_teams", norm_in_small_teams),
        Check::new("loss_of_long_rows", loss_of_long_rows),
        Check::new("batch_norm_columns", batch_norm_columns),
        Check::new("mixed_residual_block", mixed_residual_block),
        Check::new("pools_in_packs", |device| pools(device, 3e-5)),
        Check::new("mixed_pools", |device| pools(device.with_mixed_precision(), 2e-2)),
    ]
}

/// Small teams, whose blocks take a second round of rows, and not all of those.
fn norm_in_small_teams(device: Device) -> Result<Vec<Output>> {
    let inputs = [normal(&[2203, 136], 0, device)?, normal(&[136], 1, device)?, normal(&[136], 2, device)?];
    Output::all(&with_gradients(inputs, |[x, gain, bias]| {
        let centred = x - x.mean_keep::<1>();
        &centred / (centred.square().mean_keep::<1>() + 1e-5).sqrt() * gain + bias + x
    }))
}

/// Rows that stay in shared memory, in pairs of bf16, in packs and as single elements, and a few that are cut into parts.
/// One fills the 48 KiB that a kernel has without asking.
fn loss_of_long_rows(device: Device) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    let cases = [(64, 8200, true), (64, 12_288, false), (3, 8000, false), (3, 1301, false), (3, 9000, true)];
    for (rows, classes, is_bf16) in cases {
        let logits: DynTensor = normal(&[rows, classes], 0, device)? * 3.0;
        let labels = Vec::from_iter((0..rows).map(|row| (row * (classes - 1) / (rows - 1)) as u32));
        let labels = DynTensor::<u32>::from_slice(&labels, [rows])?.to_device(device)?;
        let rounded = logits.cast::<bf16>();
        rounded.eval()?;
        let inputs = [if is_bf16 { rounded.cast() } else { logits }];
        let loss = |[logits]: &[DynTensor; 1]| cross_entropy(logits, &labels) * rows as f32;
        let [gradient] = grad(&inputs, loss);
        outputs.extend(Output::all(&[loss(&inputs).into_dyn(), gradient])?);
    }
    Ok(outputs)
}

/// Totals and statistics of columns that fill no whole number of warps, in several batches of loads.
fn batch_norm_columns(device: Device) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for sizes in [[1501, 72], [1100, 7], [1030, 520]] {
        let mut norm = BatchNorm::new_sized(Dyn::size(sizes[1]));
        norm.to_device(device)?;
        let x = normal(&sizes, 0, device)?;
        outputs.extend(Output::all(&with_gradients([x], |[x]| norm.forward(x).tanh()))?);
    }
    Ok(outputs)
}

/// Statistics in one pass, sums of the gradient without the weight, and a residual sum in bf16.
fn mixed_residual_block(device: Device) -> Result<Vec<Output>> {
    let device = device.with_mixed_precision();
    let mut norm = BatchNorm::new_sized(Dyn::size(24));
    norm.weight.set(&DynTensor::<f32>::arange_sized(Sizes::any([24])).cos().typed::<shape![Dyn]>()?)?;
    norm.to_device(device)?;
    let inputs = [normal(&[3, 24, 20, 19], 0, device)? + 1.0, normal(&[24, 24, 1, 1], 1, device)? * 0.2];
    let all = with_gradients(inputs, |[x, filters]| {
        let layer = |x: &DynTensor| norm.forward(&x.conv2d(filters, Window::<1>));
        let first = layer(x).tanh();
        let second = (layer(&first) + &first).tanh();
        layer(&second) + &second
    });
    Ok(Output::all(&all)?.into_iter().map(|output| output.within(2e-2)).collect())
}

/// The images are small whole numbers, so that no precision rounds them and all find the same ties.
fn pools(device: Device, allowed: f64) -> Result<Vec<Output>> {
    let poolings: [fn(&DynTensor) -> DynTensor; 6] = [
        |x| x.max_pool2d::<3, 2, 1>(),
        |x| x.max_pool2d::<3, 1, 1>(),
        |x| x.max_pool2d::<4, 3, 2>(),
        |x| x.max_pool2d::<1, 2, 0>(),
        |x| x.avg_pool2d::<3, 2, 1>(),
        |x| x.avg_pool2d::<4, 4, 0>(),
    ];
    let (x, filters) = (normal::<f32>(&[2, 8, 9, 8], 0, device)?, normal::<f32>(&[16, 8, 1, 1], 1, device)?);
    let after = normal::<f32>(&[8, 16, 1, 1], 2, device)?;
    let all = with_gradients([x.round(), filters.round()], |[x, filters]| {
        let images = x.conv2d(filters, Window::<1>);
        let total = |pool: fn(&DynTensor) -> DynTensor| {
            (pool(&images).conv2d(&after, Window::<1>) * 0.05).square().sum_all().into_dyn()
        };
        poolings[1..].iter().fold(total(poolings[0]), |sum, &pool| sum + total(pool))
    });
    Ok(Output::all(&all)?.into_iter().map(|output| output.within(allowed)).collect())
}
