//! Inside a plan, images keep their channels last. No op between two convolutions may notice.

use shapewise::prelude::*;
use shapewise::shape::Dyn;

use crate::common::*;
use crate::plans::kernels;

const CHANNELS: usize = 12;

fn sizes(x: &DynTensor) -> [usize; 4] {
    x.sizes()[..].try_into().unwrap()
}

fn group_norm(x: &DynTensor, groups: usize) -> DynTensor {
    let groups = x.try_reshape(&[sizes(x)[0], groups, x.len() / sizes(x)[0] / groups]).unwrap();
    let standardized = (&groups - groups.mean_keep::<-1>()) / (groups.var_keep::<-1>(0) + 1e-3).sqrt();
    standardized.reshape_sized(x.sizes())
}

fn upsampled(x: &DynTensor) -> DynTensor {
    let [n, c, h, w] = sizes(x);
    let repeated = x.unsqueeze::<3>().unsqueeze::<5>().try_expand(&[n, c, h, 2, w, 2]).unwrap();
    repeated.try_reshape(&[n, c, 2 * h, 2 * w]).unwrap()
}

/// Each keeps the batch and the channels. `other` is row-major, of the same shape.
const OPS: [fn(&DynTensor, &DynTensor) -> Result<DynTensor>; 20] = [
    |x, _| Ok(x.tanh()),
    |x, other| Ok(other * x),
    |x, _| Ok(group_norm(x, 3)),
    |x, other| Ok(group_norm(x, 1) + group_norm(other, 4)),
    |x, _| Ok(BatchNorm::new_sized(Dyn::size(CHANNELS)).forward(x)),
    |x, _| Ok(Dropout::new(0.25, &mut Rng::new(1)).forward(x)),
    |x, _| Ok(upsampled(x).avg_pool2d::<3, 2, 1>()),
    |x, other| (upsampled(x) * upsampled(other)).try_slice(2, 1, sizes(x)[2], 2),
    |x, other| DynTensor::try_cat(&[other, x], 1)?.try_slice(1, 5, CHANNELS, 1),
    |x, _| DynTensor::try_cat(&[x, &x.flip::<3>().cos()], 3)?.try_slice(3, 1, sizes(x)[3], 1),
    |x, _| Ok(x.transpose::<2, 3>().sin()),
    |x, _| x.try_softmax(1),
    |x, _| Ok(x * x.try_mean(&[2, 3], true)?.sigmoid()),
    |x, _| Ok(x - x.try_max(&[0, 3], true)? + x.try_sum(&[1, 2], true)? * 0.1),
    |x, _| Ok(x.pad::<2, 1, 0>(0.5).adaptive_avg_pool2d::<Const<3>, Const<2>>()),
    |x, _| Ok(x.max_pool2d::<3, 1, 1>()),
    // A shuffle of the channels, and a flattening that no strides can follow.
    |x, _| x.try_reshape(&[2, 3, 4, x.len() / 24])?.try_permute(&[0, 2, 1, 3])?.try_reshape(&x.sizes()),
    |x, other| {
        (x.try_reshape(&[2, x.len() / 2])? + other.try_reshape(&[2, x.len() / 2])?.cumsum::<1>() * 0.05)
            .try_reshape(&x.sizes())
    },
    |x, _| {
        let tokens = x.try_reshape(&[2, CHANNELS, x.len() / 24])?.t();
        tokens.attention(&tokens, &tokens).t().try_reshape(&x.sizes())
    },
    |x, _| Ok(recompute(|| group_norm(&x.silu(), 2).cast::<f64>().tanh().cast())),
];

#[test]
fn random_ops_between_convolutions_match_the_reference() {
    let rng = &mut Rng::new(0);
    for number in 0..if chosen_device().is_some() { 5 } else { 80 } {
        let ops = [number % OPS.len(), rng.below(OPS.len()), rng.below(OPS.len())];
        let x = normal(&[2, 3, pick(&[1, 4, 6], rng), pick(&[2, 5, 8], rng)], rng);
        let first = normal(&[CHANNELS, 3, 3, 3], rng) * 0.2;
        let last = normal(&[4, CHANNELS, 1, 1], rng);
        let results = |device: Device| {
            let forward = |[x, first, last]: &[DynTensor; 3]| {
                let apply = |x: DynTensor, &op: &usize| {
                    OPS[op](&x, &on(device, &normal(&x.sizes(), &mut Rng::new(op as u64)))).unwrap()
                };
                let y = ops.iter().fold(x.conv2d(first, Window::<1, 1>), apply);
                // Also the gradient that comes from a mean, which lies in no order.
                y.conv2d(last, Window::<1>).sin() + y.mean_all()
            };
            let inputs = [&x, &first, &last].map(|tensor| on(device, tensor));
            let [dx, d_first, d_last] = grad(&inputs, |inputs| forward(inputs).sum_all());
            let results = [forward(&inputs), dx, d_first, d_last];
            eval(&results).unwrap();
            results.each_ref().map(values)
        };
        let expected = results(Device::reference());
        for (got, expected) in results(*cpus().last().unwrap())
            .iter()
            .chain(&results(Device::cpu()))
            .zip(expected.iter().cycle())
        {
            let error = relative_error(got, expected);
            assert!(error < 2e-4, "the ops {ops:?} on {:?} are off by {error}", x.sizes());
        }
    }
}

/// Loops that compute nothing, and move more than a channel's statistics.
fn copies(names: &[String]) -> Vec<&String> {
    let elements = |name: &str| {
        name.strip_prefix("loop ")?
            .split('x')
            .map(|size| size.parse::<usize>().ok())
            .product::<Option<usize>>()
    };
    names.iter().filter(|name| elements(name).is_some_and(|elements| elements > 100)).collect()
}

#[test]
fn a_run_of_layers_changes_the_layout_only_where_it_begins() -> Result<()> {
    let rng = &mut Rng::new(0);
    let model = (
        Conv2d::<3, CHANNELS, 3, 1, 1>::new(rng),
        BatchNorm::<Const<CHANNELS>>::new(),
        Dropout::new(0.5, rng),
        Conv2d::<CHANNELS, CHANNELS, 3, 2, 1>::new(rng),
    );
    let x = normal(&[2, 3, 16, 16], rng);
    let (loss, grads) = value_and_grad(&model, |(first, norm, dropout, second)| {
        let y = dropout.forward(&norm.forward(&first.forward(&x)).relu());
        let y = second.forward(&(group_norm(&y, 3).silu() + &y)).max_pool2d::<2, 2, 0>();
        GlobalAvgPool2d.forward(&y).square().sum_all()
    });
    let gradient = grads.get(&model.0.weight).unwrap();
    let names = kernels(|| eval((&loss, &gradient)));
    assert_eq!(copies(&names), ["loop 1x1536"], "{names:?}");
    Ok(())
}

#[test]
fn in_inference_the_norm_the_residual_and_the_activation_join_the_convolution() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut model = (Conv2d::<16, 16, 3, 1, 1>::new(rng), BatchNorm::<Const<16>>::new());
    model.set_training(false);
    model.to_device(Device::cpu())?;
    let x = normal(&[1, 6, 6, 16], rng).try_permute(&[0, 3, 1, 2])?;
    let names = kernels(|| (model.forward(&x) + &x).relu().eval());
    assert_eq!(
        names,
        ["conv 1x16x6x6 by 16x16x3x3 add mul max (implicit GEMM)", "loop 1x16 add sqrt div mul sub"]
    );
    Ok(())
}
