//! Choosing a device, and mixed precision.

use shapewise::prelude::*;

use crate::common::*;
use crate::examples::{failure, run, stdout};

#[test]
fn a_device_reads_as_it_prints() -> Result<()> {
    for device in [
        Device::cpu(),
        Device::reference(),
        Device::cpu().with_mixed_precision(),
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
fn bf16_is_a_spelling_of_mixed() -> Result<()> {
    let mixed = Device::cpu().with_mixed_precision();
    assert_eq!(["cpu+bf16".parse()?, Device::cpu().with_bf16()], [mixed; 2]);
    assert_eq!(mixed.to_string(), "cpu+mixed");
    Ok(())
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    for (name, is_built) in [("cuda", cfg!(feature = "cuda")), ("hip", cfg!(feature = "hip"))] {
        let message = error_message(format!("{name}:4096").parse::<Device>());
        assert_contains(&message, &[&format!("cannot use {name}:4096: ")]);
        assert_eq!(message.contains(&format!("shapewise's feature `{name}`")), !is_built);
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

/// A CPU may have no unit for bf16, so `mixed.rs` tests those that it has.
#[test]
fn mixed_precision_rounds_the_operands_of_products_and_not_the_weights() -> Result<()> {
    type Square = Tensor<shape![16, 16]>;
    let device = chosen_device().map_or(Ok(Device::reference()), |name| name.parse())?.with_mixed_precision();
    // bf16 has 8 bits: 257 is a tie that goes to 256, and 259 one that goes to 260.
    let mut layer = Dense::from_params(Param::new(Square::full(257.)), None);
    layer.to_device(device)?;
    let x = on(device, &Square::full(259.));
    assert_eq!(values(&layer.forward(&x)), [16. * 256. * 260.; 256]);
    let (_, grads) = value_and_grad(&layer, |layer| layer.forward(&x).sum_all() * 257.);
    assert_eq!(values(&grads.get(&layer.weight).unwrap()), [16. * 256. * 260.; 256]);
    // A step far below what bf16 can tell apart still reaches the weights.
    Sgd::new(2f64.powi(-28)).step(&mut layer, grads)?;
    assert_eq!(values(&layer.weight.tensor()), [257. - 260. / 65536.; 256]);
    assert_eq!(layer.device(), device);
    Ok(())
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
