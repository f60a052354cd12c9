//! The bytes that norms, pools and losses move on a GPU under `+mixed`, in a dry run.

use shapewise::prelude::*;
use shapewise::shape::Dyn;
use shapewise::{KernelProfile, Profile};

fn device() -> Device {
    Device::dry("h200").unwrap().with_mixed_precision()
}

/// It takes no memory on the host.
fn filled(sizes: &[usize]) -> Result<DynTensor> {
    let one = DynTensor::<f32>::from_slice(&[1.0], [1])?.to_device(device())?;
    let x = one + DynTensor::<f32>::arange_sized(Sizes::any(sizes));
    x.eval().map(|()| x)
}

/// Those of a loss and the gradients of all `inputs`, apart from the libraries' launches.
fn own_launches<const N: usize>(
    inputs: &[DynTensor; N],
    loss: impl Fn(&[DynTensor; N]) -> Tensor<()>,
) -> Result<Vec<KernelProfile>> {
    let all = Vec::from_iter([loss(inputs).into_dyn()].into_iter().chain(grad(inputs, &loss)));
    let (result, profile) = Profile::record(|| eval(&all[..]));
    result?;
    Ok(profile.estimated_launches().iter().filter(|launch| launch.library.is_none()).cloned().collect())
}

fn bytes(launches: &[KernelProfile]) -> f64 {
    launches.iter().map(|launch| launch.bytes).sum()
}

#[test]
fn a_cross_entropy_and_its_gradient_read_the_logits_once() -> Result<()> {
    let (rows, classes) = (512, 20_000);
    let labels = DynTensor::<u32>::from_slice(&vec![0; rows], [rows])?.to_device(device())?;
    for options in [CrossEntropy::new(), CrossEntropy::new().ignore_index(7)] {
        let launches = own_launches(&[filled(&[rows, classes])?], |[logits]| options.loss(logits, &labels))?;
        let each = bytes(&launches) / (rows * classes) as f64;
        assert!(each < 8.1, "{options:?} moves {each} bytes for each logit: {launches:#?}");
    }
    Ok(())
}

#[test]
fn a_batch_norm_takes_two_passes_each_way_and_stores_only_bf16() -> Result<()> {
    let mut norm = BatchNorm::new_sized(Dyn::size(128));
    norm.to_device(device())?;
    let inputs = [filled(&[128, 128, 32, 32])?, filled(&[128, 128, 3, 3])?];
    let bytes_each = |layers: usize, is_residual: bool| {
        let launches = own_launches(&inputs, |[x, filters]| {
            let layer = |x: DynTensor, _| {
                let y = norm.forward(&x.conv2d(filters, Window::<1, 1>));
                if is_residual { (y + x).relu() } else { y.relu() }
            };
            (0..layers).fold(x.clone(), layer).square().sum_all()
        });
        launches.map(|launches| bytes(&launches) / inputs[0].len() as f64)
    };
    // Forward, 2 for the statistics and 4 for the result. Backward, 4 for the sums and 6 for the gradient. A residual adds
    // the shortcut to the result, and to the sums its gradient, the result and the gradient that is passed on.
    for (is_residual, least) in [(false, 16.0), (true, 24.0)] {
        let layer = bytes_each(4, is_residual)? - bytes_each(3, is_residual)?;
        assert!(layer < least + 0.5, "{layer} bytes for each element, where {least} would do");
    }
    Ok(())
}

#[test]
fn a_pool_between_convolutions_moves_bf16() -> Result<()> {
    let inputs = [filled(&[8, 128, 32, 32])?, filled(&[128, 128, 3, 3])?];
    let launches = own_launches(&inputs, |[x, filters]| {
        let layer = |x: &DynTensor| x.conv2d(filters, Window::<1, 1>);
        layer(&layer(x).max_pool2d::<2, 2, 0>()).square().sum_all()
    })?;
    let pools = Vec::from_iter(launches.into_iter().filter(|launch| launch.name.starts_with("max_pool")));
    // Each way, 2 for a pixel, and for a window of four, 2 for its value and 4 for its winners.
    let each = bytes(&pools) / inputs[0].len() as f64;
    assert!(pools.len() == 2 && each < 8.5, "{each} bytes for each element: {pools:#?}");
    Ok(())
}
