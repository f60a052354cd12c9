//! Ops, gradients and training against values that PyTorch computed.

use shapewise::nn::*;
use shapewise::optim::{Ema, Lbfgs, RmsProp};
use shapewise::prelude::*;
use shapewise::shape::{Ceil, Dyn, Transpose};
use shapewise::{AttentionOptions, Element, Resampling};

use crate::catalog::catalog;
use crate::common::*;

pub fn fixture(name: &str) -> (Vec<usize>, Vec<f64>) {
    let line = include_str!("../fixtures/pytorch.txt")
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{name} |")));
    let (sizes, numbers) = line.unwrap_or_else(|| panic!("no fixture for {name}")).split_once('|').unwrap();
    (
        sizes.split_whitespace().map(|size| size.parse().unwrap()).collect(),
        numbers.split_whitespace().map(|x| x.parse().unwrap()).collect(),
    )
}

pub fn wave(sizes: &[usize], scale: f64, step: f64, phase: f64) -> DynTensor<f64> {
    tensor(
        &(0..sizes.iter().product())
            .map(|i: usize| scale * (i as f64 * step + phase).sin())
            .collect::<Vec<_>>(),
        sizes,
    )
}

pub fn digest<S: Shape, T: Element>(x: &Tensor<S, T>) -> f64 {
    values(x).iter().enumerate().map(|(i, x)| x * (i as f64 * 0.37 + 1.0).sin()).sum()
}

/// Gives the parameters the values that the script gives PyTorch's.
fn fill(model: &impl Module) {
    for (number, (_, mut param)) in model.parameters().into_iter().enumerate() {
        param.set(&wave(&param.tensor().sizes(), 0.3, 1.3, number as f64).cast()).unwrap();
    }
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
        fill(&model);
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

#[test]
fn schedules_give_the_same_rates() {
    for (name, schedule) in [
        ("constant", Schedule::constant()),
        ("step", Schedule::step(3, 0.5)),
        ("exponential", Schedule::exponential(0.9)),
        ("linear", Schedule::linear(8, 0.1)),
        ("cosine", Schedule::cosine(11, 0.05)),
        ("one_cycle", Schedule::one_cycle(12, 0.3)),
    ] {
        for (name, schedule, steps) in
            [(name.to_owned(), schedule.clone(), 12), (format!("warm_{name}"), schedule.warm_up(4), 16)]
        {
            let (mut w, mut optimizer) = (Param::new(Tensor::new(0f32)), Sgd::new(0.2).schedule(schedule));
            let (mut rates, mut moves) = (Vec::new(), Vec::new());
            for _ in 0..steps {
                rates.push(optimizer.scheduled_rate());
                w.set(&Tensor::new(0f32)).unwrap();
                let (_, grads) = value_and_grad(&w, |w| -w.tensor());
                optimizer.step(&mut w, grads).unwrap();
                moves.extend(values(&w.tensor()));
            }
            let expected = fixture(&format!("schedule_{name}")).1;
            assert_near(&name, &rates, &expected, 0., 1e-10);
            assert_near(&name, &moves, &expected, 0., 1e-7);
        }
    }
}

#[test]
fn optimizers_take_the_same_steps() {
    fn check(name: &str, mut optimizer: Optimizer<impl UpdateRule>) {
        let mut model = (Linear::<3, 4>::new(&mut Rng::new(0)), Tanh, Linear::<4, 2>::new(&mut Rng::new(0)));
        fill(&model);
        for step in 0..6 {
            let (x, y) =
                (wave(&[5, 3], 2., 0.7, step.into()).cast(), wave(&[5, 2], 1., 1.1, step.into()).cast());
            let (_, grads) = value_and_grad(&model, |model| mse_loss(&model.forward(&x), &y));
            optimizer.step(&mut model, grads).unwrap();
        }
        let got: Vec<f64> = model.parameters().iter().map(|(_, param)| digest(&param.tensor())).collect();
        assert_near(name, &got, &fixture(&format!("optimizer_{name}")).1, 2e-6, 1e-6);
    }
    check("sgd", Sgd::new(0.1));
    check("momentum", Sgd::new(0.1).momentum(0.9).weight_decay(0.05));
    check("nesterov", Sgd::new(0.1).nesterov(0.8));
    check("adam", Adam::new(0.05));
    check("adam_decay", Adam::new(0.05).betas(0.8, 0.9).eps(1e-3).weight_decay(0.1));
    check("adamw", AdamW::new(0.05));
    check("clip_value", Sgd::new(0.1).clip_value(0.05));
    check("clip_both", Sgd::new(0.1).momentum(0.5).clip_norm(0.2).clip_value(0.05));
    check("rmsprop", RmsProp::new(0.01));
    check(
        "rmsprop_options",
        RmsProp::new(0.02).alpha(0.9).eps(1e-3).weight_decay(0.1).momentum(0.5).centered(),
    );
    let groups = [ParamGroup::new(["2"]).learning_rate(0.01), ParamGroup::new(["*.bias"]).weight_decay(0.)];
    let optimizer = AdamW::new(0.05).weight_decay(0.3).schedule(Schedule::exponential(0.8));
    check("groups", groups.into_iter().fold(optimizer, AdamW::group));
}

fn digests(model: &impl Module) -> Vec<f64> {
    model.parameters().iter().map(|(_, param)| digest(&param.tensor())).collect()
}

#[test]
fn lbfgs_takes_the_same_steps() -> Result<()> {
    let mut model = (Linear::<3, 4>::new(&mut Rng::new(0)), Tanh, Linear::<4, 2>::new(&mut Rng::new(0)));
    fill(&model);
    let (x, y) = (wave(&[5, 3], 2., 0.7, 0.).cast(), wave(&[5, 2], 1., 1.1, 0.).cast());
    let mut optimizer = Lbfgs::new().fixed_rate(0.5).max_iterations(3).history(4);
    for _ in 0..2 {
        optimizer.step(&mut model, |model| mse_loss(&model.forward(&x), &y))?;
    }
    assert_near("lbfgs", &digests(&model), &fixture("lbfgs").1, 2e-5, 1e-5);
    Ok(())
}

#[test]
fn a_moving_average_follows_parameters_and_buffers() -> Result<()> {
    let mut model = (Linear::<3, 4>::new(&mut Rng::new(0)), BatchNorm::<Const<4>>::new());
    fill(&model);
    let mut average = Ema::new(&model, 0.7);
    for step in 0..4 {
        let (x, y) = (wave(&[5, 3], 2., 0.7, step.into()).cast(), wave(&[5, 4], 1., 1.1, step.into()).cast());
        let (_, grads) = value_and_grad(&model, |model| mse_loss(&model.forward(&x), &y));
        Sgd::new(0.5).step(&mut model, grads)?;
        average.update(&model)?;
    }
    let output = digest(&average.model().forward(&wave(&[5, 3], 1., 0.7, 9.).cast()));
    assert_near("ema", &[vec![output], digests(&average)].concat(), &fixture("ema").1, 2e-6, 1e-6);
    Ok(())
}

#[test]
fn losses_and_their_gradients_match() {
    type Loss<'a> = &'a dyn Fn(&DynTensor<f64>, &DynTensor<f64>) -> Tensor<shape![], f64>;
    let (labels, padded) = (vector(&[0u8, 4, 2, 2]), vector(&[0i64, -100, 2, -100]));
    let weights = vector(&[0.5, 1.0, 2.0, 0.0, 3.0]);
    let both = CrossEntropy::new().label_smoothing(0.2).ignore_index(-100);
    let summed = |losses: DynTensor<f64>| (wave(&losses.sizes(), 1., 0.37, 1.) * losses).sum_all();
    let losses: [(&str, Loss); 16] = [
        ("mse", &mse_loss),
        ("l1", &l1_loss),
        ("huber", &|a, b| huber_loss(a, b, 0.7)),
        ("bce", &|a, b| binary_cross_entropy(&a.sigmoid(), &b.sigmoid())),
        ("bce_logits", &|a, b| binary_cross_entropy_with_logits(&(a * 20.), &b.sigmoid())),
        ("kl", &|a, b| kl_div_loss(&a.log_softmax::<-1>(), &b.softmax::<-1>())),
        ("nll", &|a, b| nll_loss(&(a * b), &labels)),
        ("smoothed", &|a, b| CrossEntropy::new().label_smoothing(0.2).loss(&(a * b), &labels)),
        ("ignored", &|a, b| CrossEntropy::new().ignore_index(-100).loss(&(a * b), &padded)),
        ("ignored_class", &|a, b| CrossEntropy::new().ignore_index(2).loss(&(a * b), &labels)),
        ("both", &|a, b| both.loss(&(a * b), &padded)),
        ("weighted", &|a, b| CrossEntropy::new().weighted_loss(&(a * b), &labels, &weights)),
        ("weighted_both", &|a, b| both.weighted_loss(&(a * b), &padded, &weights)),
        ("weighted_bce", &|a, b| {
            weighted_binary_cross_entropy_with_logits(&(a * 20.), &b.sigmoid(), &weights)
        }),
        ("each_element", &|a, b| {
            summed(unreduced::mse_loss(a, b) * unreduced::binary_cross_entropy_with_logits(a, &b.sigmoid()))
        }),
        ("each_row", &|a, b| {
            let product = unreduced::cross_entropy(a, &labels) * unreduced::nll_loss(b, &labels);
            let divergence = unreduced::kl_div_loss(&a.log_softmax::<-1>(), &b.softmax::<-1>());
            summed(
                both.unreduced(&(a * b), &padded)
                    + both.weighted_unreduced(a, &padded, &weights)
                    + product
                    + divergence,
            )
        }),
    ];
    let (a, b) = (wave(&[4, 5], 2.0, 1.7, 0.3), wave(&[4, 5], 1.5, 0.9, 2.0));
    for (name, loss) in losses {
        let (da, db) = grad((&a, &b), |(a, b)| loss(a, b));
        let got = [digest(&loss(&a, &b)), digest(&da), digest(&db)];
        assert_near(name, &got, &fixture(&format!("loss_{name}")).1, 1e-9, 1e-9);
    }
}

/// Two steps in training mode, then the output in evaluation mode, and the parameters.
fn check<M: Module>(
    name: &str,
    mut model: M,
    sizes: &[usize],
    forward: impl Fn(&M, &DynTensor) -> DynTensor,
) {
    fill(&model);
    let (mut got, input) = (Vec::new(), |step: u8| wave(sizes, 2., 0.7, step.into()).cast() + 0.5);
    for step in 0..2 {
        let (loss, grads) = value_and_grad(&model, |model| {
            let y = forward(model, &input(step));
            (&y * wave(&y.sizes(), 1., 0.37, 1.).cast()).sum_all()
        });
        Sgd::new(0.02).step(&mut model, grads).unwrap();
        got.extend(values(&loss));
    }
    model.set_training(false);
    let (y, (sizes, expected)) = (forward(&model, &input(2)), fixture(&format!("layer_{name}")));
    got.extend(
        [&y].into_iter()
            .map(digest)
            .chain(model.parameters().iter().map(|(_, param)| digest(&param.tensor()))),
    );
    assert_eq!(*y.sizes(), sizes, "{name}");
    assert_near(name, &got, &expected, 1e-5, 1e-5);
}

#[test]
fn layers_train_and_evaluate_alike() {
    let rng = &mut Rng::new(0);
    check("rms_norm", RmsNorm::<Const<6>>::new(), &[2, 3, 6], Forward::forward);
    check("batch_norm_rows", BatchNorm::<Const<3>>::new(), &[5, 3], Forward::forward);
    check(
        "batch_norm_images",
        BatchNorm::<Const<3>>::new().momentum(0.4).eps(0.01),
        &[2, 3, 4, 5],
        Forward::forward,
    );
    check(
        "conv1d",
        (Conv1d::<3, 4, 3, 2, 1>::new(rng), AvgPool1d::<2>, MaxPool1d::<2, 1>),
        &[2, 3, 13],
        Forward::forward,
    );
    let cnn =
        (Conv2d::<2, 3, 3, 1, 1>::new(rng), MaxPool2d::<2>, Conv2d::<3, 4, 2>::new(rng).without_bias(), Silu);
    check("conv2d", (cnn, AvgPool2d::<2, 1, 1>, GlobalAvgPool2d), &[2, 2, 6, 8], Forward::forward);
    let (two, three) = (Const::<2>::size(2), Const::<3>::size(3));
    let dilated = Convolution2d::new_sized(two, three, three, two, DynWindow::new(2, 1, 2), rng);
    check("dilated", (dilated, Flatten::<Const<36>>::new()), &[2, 2, 7, 8], Forward::forward);
    let activations =
        (Linear::<3, 5>::new(rng), Gelu, Softplus, LogSoftmax, GeluTanh, Sigmoid, Relu, Softmax);
    check("activations", activations, &[4, 3], Forward::forward);

    let memory: DynTensor = wave(&[2, 5, 4], 1., 0.9, 2.).cast();
    let is_real = tensor(&[true, true, true, false, false, true, true, true, true, false], &[2, 5]);
    let padded = memory.masked_fill(&!is_real.unsqueeze::<-1>(), f32::NAN);
    let layer = || CrossAttention::<Const<6>, Const<2>, Const<4>>::new(&mut Rng::new(0));
    check("cross_attention", layer(), &[2, 3, 6], |layer, x| layer.forward(x, &memory));
    check("masked_attention", layer(), &[2, 3, 6], |layer, x| layer.forward_masked(x, &padded, &is_real));
}

#[test]
fn further_norms_convolutions_and_activations_train_alike() {
    let rng = &mut Rng::new(0);
    check("group_norm", GroupNorm::<Const<2>, Const<6>>::new().eps(0.01), &[2, 6, 3, 4], Forward::forward);
    let norm = InstanceNorm::<Const<3>>::new;
    check("instance_norm", (norm().affine(), Tanh, norm()), &[2, 3, 7], Forward::forward);
    check("grouped", GroupedConv2d::<4, 6, 2, 3, 2, 1>::new(rng), &[2, 4, 5, 6], Forward::forward);
    type Uneven = Convolution<
        Const<4>,
        Const<6>,
        shape![2, 3],
        (Transpose<Window<3>>, Transpose<Window<1, 1>>),
        Const<2>,
    >;
    check(
        "transposed",
        (ConvTranspose2d::<2, 4, 3, 2, 1, 1>::new(rng), Uneven::new(rng)),
        &[2, 2, 3, 4],
        Forward::forward,
    );
    check("transposed1d", ConvTranspose1d::<3, 2, 4, 3, 2, 2>::new(rng), &[2, 3, 5], Forward::forward);
    let volumes = (
        Conv3d::<2, 3, 3, 1, 1>::new(rng),
        MaxPool::<shape![2, 2, 2], Ceil<Window<2>>>::new(),
        ConvTranspose3d::<3, 2, 2, 2>::new(rng),
        AvgPool::<shape![2, 2, 2], Window>::new(),
    );
    check("volumes", volumes, &[1, 2, 3, 4, 5], Forward::forward);
    let generic = (
        SameConv2d::<Const<2>, Const<3>, 4>::new(rng),
        DownConv2d::<Const<3>, Const<4>>::new(rng),
        UpConv2d::<Const<4>, Const<2>>::new(rng),
        Upsample2d(Resampling::Bilinear),
    );
    check("generic_sizes", generic, &[1, 2, 4, 6], Forward::forward);
    let activations =
        (PRelu::<Const<3>>::new(), LeakyRelu(0.1), Elu(0.5), Mish, Selu, Hardswish, Hardsigmoid, Relu6);
    check("more_activations", activations, &[4, 3, 2], Forward::forward);
}

#[test]
fn encoders_train_alike() {
    let rng = &mut Rng::new(0);
    let options = AttentionOptions::new().bias(&wave(&[2, 5, 5], 1., 0.9, 2.).cast::<f32>()).window(3);
    check("self_attention", SelfAttention::<Const<6>, Const<2>>::new(rng), &[2, 5, 6], |layer, x| {
        layer.forward_with(x, &options)
    });
    let block = EncoderBlock::<Const<6>, Const<2>, Const<10>>::new(0.0, rng);
    check("encoder", block.clone(), &[2, 5, 6], Forward::forward);
    let is_real = tensor(&[true, true, true, false, false, true, true, true, true, false], &[2, 5]);
    let is_padding = !is_real.unsqueeze::<-1>();
    check("post_norm_encoder", block.post_norm(), &[2, 5, 6], |block, x| {
        block.forward_masked(&x.masked_fill(&is_padding, f32::NAN), &is_real).masked_fill(&is_padding, 0.0)
    });
}

#[test]
fn recurrent_layers_train_alike() {
    let rng = &mut Rng::new(0);
    check("lstm", Lstm::<Const<4>, Const<5>>::new(1, rng), &[3, 6, 4], Forward::forward);
    check("gru", Gru::<Const<4>, Const<5>>::new(1, rng), &[6, 4], Forward::forward);

    let lengths = vector(&[6u32, 2, 4]);
    let is_padding =
        DynTensor::arange_sized(Sizes::any([6, 1])).ge(lengths.reshape_sized(Sizes::any([3, 1, 1])));
    let padded = |x: &DynTensor| x.masked_fill(&is_padding, f32::NAN);
    let layers =
        |step, phase| (0..4).map(|at| wave(&[4, 3, 5], 1., step, phase).cast().at::<0>(at)).collect();
    let joined = |(y, state): (DynTensor, RecurrentState<Any>)| {
        DynTensor::cat_all::<1, Dyn>(&[vec![y.flatten::<Dyn>()], state.hidden, state.cell].concat())
    };
    let lstm = Lstm::<Const<4>, Const<5>, Bidirectional>::new(2, rng);
    let names: Vec<String> = lstm.parameters().into_iter().map(|(path, _)| path).collect();
    assert!(include_str!("../fixtures/pytorch.txt").contains(&format!("lstm_names {}\n", names.join(" "))));
    let mut state = RecurrentState { hidden: layers(0.9, 2.), cell: layers(0.4, 1.) };
    check("deep_lstm", lstm, &[3, 6, 4], |layer, x| {
        joined(layer.run(&padded(x), Some(&state), Some(&lengths)))
    });
    state.cell.clear();
    let gru = Gru::<Const<4>, Const<5>, Bidirectional>::new(2, rng);
    check("deep_gru", gru, &[3, 6, 4], |layer, x| {
        joined(layer.run(&padded(x), Some(&state), Some(&lengths)))
    });
}
