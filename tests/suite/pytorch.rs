//! Ops, gradients and training against values that PyTorch computed.

use shapewise::Element;
use shapewise::prelude::*;

use crate::catalog::catalog;
use crate::common::*;

fn fixture(name: &str) -> (Vec<usize>, Vec<f64>) {
    let line = include_str!("../fixtures/pytorch.txt")
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{name} |")));
    let (sizes, numbers) = line.unwrap_or_else(|| panic!("no fixture for {name}")).split_once('|').unwrap();
    (
        sizes.split_whitespace().map(|size| size.parse().unwrap()).collect(),
        numbers.split_whitespace().map(|x| x.parse().unwrap()).collect(),
    )
}

fn wave(sizes: &[usize], scale: f64, step: f64, phase: f64) -> DynTensor<f64> {
    tensor(
        &(0..sizes.iter().product())
            .map(|i: usize| scale * (i as f64 * step + phase).sin())
            .collect::<Vec<_>>(),
        sizes,
    )
}

fn digest<S: Shape, T: Element>(x: &Tensor<S, T>) -> f64 {
    values(x).iter().enumerate().map(|(i, x)| x * (i as f64 * 0.37 + 1.0).sin()).sum()
}

#[test]
fn every_op_and_its_gradient_match() {
    for device in [Device::cpu(), Device::reference()] {
        let (a, b) =
            (on(device, &wave(&[2, 4, 6], 2.0, 1.7, 0.3)), on(device, &wave(&[2, 4, 6], 1.5, 0.9, 2.0)));
        for case in catalog::<f64>() {
            let (result, (sizes, expected)) = ((case.op)(&a, &b), fixture(case.name));
            assert_eq!(*result.sizes(), sizes, "{}", case.name);
            let weights = on(device, &wave(&sizes, 1.0, 0.37, 1.0));
            let (da, db) = grad((&a, &b), |(a, b)| ((case.op)(a, b) * &weights).sum_all());
            assert_near(case.name, &[&result, &da, &db].map(digest), &expected, 1e-9, 1e-9);
        }
    }
}

#[test]
fn a_decoder_trains_as_in_pytorch() -> Result<()> {
    for device in devices() {
        let mut model = Gpt::new(0.0, 0);
        for (number, (_, mut param)) in model.parameters().into_iter().enumerate() {
            param.set(&wave(&param.tensor().sizes(), 0.3, 1.3, number as f64).cast())?;
        }
        model.to_device(device)?;
        let (ids, next) = text(2, 13);
        let batch = (on(device, &ids), on(device, &next));
        let mut optimizer = AdamW::new(0.01).betas(0.8, 0.95).eps(1e-3).weight_decay(0.1).clip_norm(0.25);
        for step in 0..3 {
            let (loss, grads) = value_and_grad(&model, |model| model.loss(&batch));
            let gradients: Vec<_> =
                model.parameters().iter().map(|(_, param)| grads.get(param).unwrap()).collect();
            optimizer.step(&mut model, grads)?;
            let got: Vec<f64> = [digest(&loss)].into_iter().chain(gradients.iter().map(digest)).collect();
            assert_near(
                &format!("step {step} on {device}"),
                &got,
                &fixture(&format!("gpt_step_{step}")).1,
                1e-5,
                1e-5,
            );
        }
        let got: Vec<f64> = model.parameters().iter().map(|(_, param)| digest(&param.tensor())).collect();
        assert_near(&format!("weights on {device}"), &got, &fixture("gpt_weights").1, 1e-5, 1e-5);
    }
    Ok(())
}
