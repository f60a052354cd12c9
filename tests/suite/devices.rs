//! Choosing a device, and mixed precision.

use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{failure, run, stdout};

#[test]
fn a_device_reads_as_it_prints() -> Result<()> {
    for device in [
        Device::cpu(),
        Device::reference(),
        Device::cpu().with_bf16(),
        Device::cpu().with_tf32(),
        Device::best(),
    ] {
        assert_eq!(device.to_string().parse::<Device>()?, device);
    }
    assert_eq!(" CPU:0 ".parse::<Device>()?, Device::cpu());
    for text in ["", "gpu", "cuda:", "cuda:-1", "cpu:1", "cpu+fp8"] {
        assert_contains(&error_message(text.parse::<Device>()), &["expected cpu, cuda:N, hip:N"]);
    }
    Ok(())
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    for (name, is_built) in [("cuda", cfg!(feature = "cuda")), ("hip", cfg!(feature = "hip"))] {
        let message = error_message(format!("{name}:4096").parse::<Device>());
        assert_contains(&message, &[&format!("cannot use {name}:4096: ")]);
        assert_eq!(message.contains(&format!("add `--features {name}`")), !is_built);
    }
    assert_contains(
        &failure(run("tiny_lm", &["--device", "cuda:4096"], &[])),
        &["--device", "cannot use cuda:4096"],
    );
}

#[test]
fn device_check_passes_on_the_cpu() {
    let printed = stdout(run("device_check", &["--device", "cpu"], &[]));
    assert!(printed.lines().filter(|line| line.ends_with("  ok")).count() > 100, "{printed}");
    assert_contains(&printed, &["\nattention ", "\ntraining "]);
}

#[test]
fn mixed_precision_rounds_the_operands_of_products_and_nothing_else() -> Result<()> {
    // bf16 has 8 bits: 257 is a tie that goes to 256, and 259 one that goes to 260.
    for device in devices().into_iter().map(Device::with_bf16) {
        let mut layer = Dense::from_params(
            Param::new(Tensor::new([[257f32, 1.]])),
            Some(Param::new(Tensor::new([0.5f32]))),
        );
        layer.to_device(device)?;
        let x = on(device, &Tensor::new([[1f32, 259.]]));
        assert_values(&layer.forward(&x), &[516.5]);
        let (loss, grads) = value_and_grad(&layer, |layer| layer.forward(&x).sum_all() * 257.);
        assert_values(&grads.get(&layer.weight).unwrap(), &[256., 256. * 260.]);
        // A step far below what bf16 can tell apart still reaches the weights.
        Sgd::new(1. / 65536.).step(&mut layer, grads)?;
        assert_values(&loss, &[516.5 * 257.]);
        assert_values(&layer.weight.tensor(), &[257. - 1. / 256., 1. - 260. / 256.]);
        assert_eq!(layer.device(), device);
    }
    Ok(())
}

#[test]
fn mixed_precision_leaves_attention_in_f32_on_every_device() {
    // Scores of 1001 and 1000, which bf16 cannot tell apart, give the weights sigmoid(1) and sigmoid(-1).
    let weight = 1. / (1. + (-1f64).exp());
    for device in devices().into_iter().map(Device::with_bf16) {
        let q = on(device, &Tensor::new([[1f32]]));
        let [k, v] = [[[1001f32], [1000.]], [[1.], [0.]]].map(|rows| on(device, &Tensor::new(rows)));
        assert_values(&q.attention(&k, &v), &[weight]);
        let slope = weight * (1. - weight);
        assert_values(&grad(&k, |k| q.attention(k, &v).sum_all()), &[slope, -slope]);
    }
}

#[test]
fn a_trainer_takes_each_batch_to_its_model_and_a_trace_stays_where_it_was_made() -> Result<()> {
    let (x, mut model) = (
        Tensor::<shape![Batch, 1]>::from_vec(vec![1., 2., 3.], [3, 1])?,
        Linear::<1, 1>::new(&mut Rng::new(0)),
    );
    let mut traced = trace(&x, |x| model.forward(x))?;
    let batches = Batches::new((x.clone(), &x * 2.), 2)?;
    model.to_device(Device::reference())?;
    let history = Trainer::new(&mut model, &mut Sgd::new(0.05), &batches)
        .epochs(200)
        .validate_on(&batches)
        .verbosity(Verbosity::Silent)
        .fit(|model, (x, y)| mse_loss(&model.forward(x), y))?;
    assert!(history.get("validation_loss").unwrap()[199] < 1e-3);
    assert_contains(&error_message(traced.call(&x)), &["the weights have moved to reference"]);
    Ok(())
}

#[test]
fn a_decoder_learns_in_mixed_precision_as_in_f32() -> Result<()> {
    let losses = |device| -> Result<Vec<f64>> {
        let (mut model, mut optimizer, (ids, next)) = (Gpt::new(0., 0), AdamW::new(3e-3), text(2, 20));
        model.to_device(device)?;
        let batch = (on(device, &ids), on(device, &next));
        let step = |_| {
            let (loss, grads) = value_and_grad(&model, |model| model.loss(&batch));
            optimizer.step(&mut model, grads).map(|()| values(&loss)[0])
        };
        (0..40).map(step).collect()
    };
    let (mixed, exact) = (losses(Device::cpu().with_bf16())?, losses(Device::cpu())?);
    assert_near("losses", &mixed, &exact, 0.02, 0.);
    assert!(mixed != exact && mixed[39] < mixed[0] / 2.);
    Ok(())
}
