use shapewise::optim::{Ema, Lbfgs};
use shapewise::prelude::*;

use crate::common::*;

type Pair = Param<shape![2]>;

/// Gradients that are exactly `slope`.
fn gradients(w: &Pair, slope: [f32; 2]) -> Grads {
    value_and_grad(w, |w| (w.tensor() * Tensor::new(slope)).sum_all()).1
}

fn pair(values: [f32; 2]) -> Pair {
    Param::new(Tensor::new(values))
}

#[test]
fn a_tied_weight_is_stepped_once() -> Result<()> {
    let tied = || {
        let w = Param::new(Tensor::new([2f32]));
        (w.tie(), w)
    };
    let loss = |(a, b): &(Param<shape![1]>, Param<shape![1]>)| (3. * a.tensor() + 5. * b.tensor()).sum_all();
    let (mut with_sgd, mut with_adam) = (tied(), tied());
    let grads = [&with_sgd, &with_adam].map(|model| value_and_grad(model, loss).1);
    assert_values(&grads[0].get(&with_sgd.0).unwrap(), &[8.]);
    let [for_sgd, for_adam] = grads;
    Sgd::new(0.125).step(&mut with_sgd, for_sgd)?;
    AdamW::new(0.1).weight_decay(0.).step(&mut with_adam, for_adam)?;
    [(with_sgd.0, 1.), (with_sgd.1, 1.), (with_adam.0, 1.9), (with_adam.1, 1.9)]
        .iter()
        .for_each(|(w, value)| assert_values(&w.tensor(), &[*value]));
    Ok(())
}

#[test]
fn adam_corrects_its_bias() -> Result<()> {
    let (mut w, mut optimizer) = (pair([1., 2.]), AdamW::new(0.1).weight_decay(0.));
    for (slope, expected) in
        [([1., -2.], [0.9, 2.1]), ([0.5, 4.], [0.806782, 2.06339]), ([-3., 1.], [0.841504, 2.021825])]
    {
        let grads = gradients(&w, slope);
        optimizer.step(&mut w, grads)?;
        assert_values(&w.tensor(), &expected);
    }
    Ok(())
}

#[test]
fn a_step_with_gradients_that_are_not_finite_changes_nothing() {
    for (device, clip) in devices().into_iter().flat_map(|device| [(device, false), (device, true)]) {
        let mut model = [1f32, 2.].map(|x| Param::new(on(device, &Tensor::new([x; 40]))));
        let optimizer = AdamW::new(0.1).weight_decay(0.1);
        let mut optimizer = if clip { optimizer.clip_norm(100.) } else { optimizer };
        let mut step = |model: &mut [Param<shape![40]>; 2], [da, db]: [f32; 2]| {
            let (_, grads) = value_and_grad(model, |[a, b]| (a.tensor() * da + b.tensor() * db).sum_all());
            optimizer.step(model, grads)
        };
        step(&mut model, [1., 1.]).unwrap();
        model.iter().zip([0.89, 1.88]).for_each(|(w, expected)| assert_values(&w.tensor(), &[expected; 40]));
        let before = weights(&model);
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(matches!(step(&mut model, [1., bad]), Err(Error::NonFiniteGradients { .. })));
            assert_eq!(weights(&model), before);
        }
        step(&mut model, [-2., 3.]).unwrap();
        model
            .iter()
            .zip([0.91771, 1.769422])
            .for_each(|(w, expected)| assert_values(&w.tensor(), &[expected; 40]));
    }
}

#[test]
fn a_huge_but_finite_gradient_is_taken() -> Result<()> {
    let mut w = pair([0., 0.]);
    let grads = gradients(&w, [3e38, 3e38]);
    Sgd::new(1e-37).step(&mut w, grads)?;
    assert_near("weights", &values(&w.tensor()), &[-30., -30.], 1e-4, 0.);
    Ok(())
}

#[test]
fn stale_and_foreign_gradients_are_refused() -> Result<()> {
    let (mut model, mut other) =
        (Linear::<2, 1>::new(&mut Rng::new(0)), Linear::<2, 1>::new(&mut Rng::new(0)));
    let grads = || value_and_grad(&model, |model| model.forward(&Tensor::new([1., 2.])).sum_all()).1;
    let (first, second, third, mut optimizer) = (grads(), grads(), grads(), Sgd::new(0.1));
    let mut copy = model.clone();
    optimizer.step(&mut model, first)?;
    let before = (weights(&model), weights(&other), weights(&copy));
    assert_eq!(
        error_message(optimizer.step(&mut model, second)),
        "refused, nothing changed: the gradient of `weight` belongs to older weights; compute it again"
    );
    assert_eq!(
        error_message(optimizer.step(&mut other, third.clone())),
        "refused, nothing changed: the gradient of `weight` belongs to another model"
    );
    assert!(matches!(optimizer.step(&mut copy, third), Err(Error::ForeignGradients { .. })));
    assert_eq!((weights(&model), weights(&other), weights(&copy)), before);
    Ok(())
}

#[test]
fn a_bad_label_fails_the_step_and_keeps_the_model() -> Result<()> {
    let (mut model, mut optimizer, good) = (Gpt::new(0.0, 0), AdamW::new(0.01), text(2, 5));
    let mut step = |model: &mut Gpt, batch: &(Ids, Ids)| {
        let (_, grads) = value_and_grad(model, |model| model.loss(batch));
        optimizer.step(model, grads)
    };
    step(&mut model, &good)?;
    let before = weights(&model);
    assert!(matches!(step(&mut model, &(good.0.clone(), &good.1 + 9)), Err(Error::Index { size: 11, .. })));
    assert_eq!(weights(&model), before);
    step(&mut model, &good)
}

#[test]
fn clipping_scales_all_gradients_together() -> Result<()> {
    for (max_norm, scale) in [(6.5, 0.5), (13.5, 1.)] {
        let mut model = (pair([0., 0.]), pair([0., 0.]));
        let (_, grads) = value_and_grad(&model, |(a, b)| {
            (a.tensor() * Tensor::new([3., 4.]) + b.tensor() * Tensor::new([0., 12.])).sum_all()
        });
        Sgd::new(1.).clip_norm(max_norm).step(&mut model, grads)?;
        assert_values(
            &model.0.tensor().cat::<0, _>(&model.1.tensor()),
            &[-3. * scale, -4. * scale, 0., -12. * scale],
        );
    }
    Ok(())
}

#[test]
fn tensors_built_before_a_step_keep_the_old_weights() -> Result<()> {
    type Holder = fn(&Tensor<shape![2]>, &Tensor<shape![2]>) -> Tensor<shape![2]>;
    let evaluated_view: Holder = |w, _| {
        let view = w.flip::<0>();
        view.eval().map(|()| view).unwrap()
    };
    let holders: [(Holder, _); 5] = [
        (|w, _| 3. * w, [12., 18.]),
        (|w, _| w.clone(), [4., 6.]),
        (evaluated_view, [6., 4.]),
        (|_, squares| squares.clone(), [16., 36.]),
        (|_, squares| squares + 1., [17., 37.]),
    ];
    for (hold, expected) in holders {
        let (mut w, mut held) = (pair([4., 6.]), None);
        w.tensor().eval()?;
        let (loss, grads) = value_and_grad(&w, |w| {
            let squares = w.tensor().square();
            held = Some(hold(&w.tensor(), &squares));
            squares.sum_all()
        });
        Sgd::new(0.25).step(&mut w, grads)?;
        assert_values(&w.tensor(), &[2., 3.]);
        assert_values(&loss, &[52.]);
        assert_values(&held.unwrap(), &expected);
    }
    Ok(())
}

#[test]
fn gradients_accumulate() -> Result<()> {
    let mut w = pair([1., 2.]);
    let mut sum = gradients(&w, [1., 10.]);
    sum.eval()?;
    sum.accumulate(gradients(&w, [3., -2.]))?;
    assert!(matches!(
        sum.accumulate(gradients(&pair([1., 2.]), [9., 9.])),
        Err(Error::ForeignGradients { .. })
    ));
    sum.scale(0.5);
    Sgd::new(1.).step(&mut w, sum)?;
    assert_values(&w.tensor(), &[-1., -2.]);
    Ok(())
}

#[test]
fn a_parameter_that_the_loss_ignores_is_left_alone() -> Result<()> {
    let mut model = (pair([1., 2.]), pair([3., 4.]));
    let (_, grads) = value_and_grad(&model, |(used, _)| used.tensor().sum_all());
    assert!(grads.get(&model.1).is_none());
    AdamW::new(0.1).weight_decay(0.5).step(&mut model, grads)?;
    assert_values(&model.1.tensor(), &[3., 4.]);
    Ok(())
}

#[test]
fn an_optimizer_follows_its_model_to_another_device() -> Result<()> {
    let (mut w, mut optimizer) = (pair([1., 2.]), AdamW::new(0.1).weight_decay(0.));
    for (device, slope) in [(Device::cpu(), [1., -2.]), (Device::reference(), [0.5, 4.])] {
        w.to_device(device)?;
        let (_, grads) = value_and_grad(&w, |w| (w.tensor() * on(device, &Tensor::new(slope))).sum_all());
        optimizer.step(&mut w, grads)?;
    }
    assert_values(&w.tensor(), &[0.806782, 2.06339]);
    Ok(())
}

#[test]
fn settings_out_of_range_are_named() {
    let mut w = pair([1., 2.]);
    for (mut optimizer, message) in [
        (AdamW::new(f64::NAN), "the learning rate must be finite and at least 0, but is NaN"),
        (AdamW::new(0.1).betas(0.9, 1.), "a beta must be at least 0 and below 1, but is 1"),
        (AdamW::new(0.1).eps(0.), "eps must be above 0, but is 0"),
        (AdamW::new(0.1).weight_decay(-1.), "the weight decay must be finite and at least 0, but is -1"),
        (AdamW::new(0.1).clip_norm(0.), "the clipping norm must be above 0, but is 0"),
    ] {
        let grads = gradients(&w, [1., 1.]);
        assert_eq!(error_message(optimizer.step(&mut w, grads)), message);
    }
    assert_values(&w.tensor(), &[1., 2.]);
}

#[test]
fn readers_on_other_threads_never_see_a_half_written_step() {
    let mut w = Param::new(Tensor::<shape![50_000]>::zeros() + Tensor::new(0f32));
    let (reader, (losses, received)) = (w.tie(), std::sync::mpsc::channel::<(f32, Tensor<shape![]>)>());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for (expected, loss) in received {
                assert_eq!(loss.item().unwrap(), expected);
                let now = reader.tensor();
                assert_eq!((now.max_all() - now.min_all()).item().unwrap(), 0.);
            }
        });
        for step in 0..200 {
            let (loss, grads) = value_and_grad(&w, |w| w.tensor().sum_all());
            losses.send((-50_000. * step as f32, loss)).unwrap();
            Sgd::new(1.).step(&mut w, grads).unwrap();
        }
        drop(losses);
    });
}

#[test]
fn lbfgs_finds_the_bottom_of_rosenbrocks_valley() -> Result<()> {
    let mut model = [-1.2f32, 1.0, 7.0].map(|start| Param::new(Tensor::new(start)));
    model[2].set_frozen(true);
    let valley = |[x, y, frozen]: &[Param<()>; 3]| {
        (1.0 - x.tensor()).square()
            + (y.tensor() - x.tensor().square()).square() * 100.0
            + (frozen.tensor() - 7.0)
    };
    let loss = Lbfgs::new().max_iterations(50).step(&mut model, valley)?;
    assert_eq!(loss, valley(&model).item()?);
    assert_near("bottom", &model.each_ref().map(|param| values(&param.tensor())[0]), &[1., 1., 7.], 1e-3, 0.);
    Ok(())
}

#[test]
fn lbfgs_steps_back_from_a_loss_that_is_not_finite_or_changes_nothing() -> Result<()> {
    // Its minimum is at 0.01, and a first move of length 1 ends below 0.
    let barrier = |x: &Param<()>| x.tensor() * 100.0 - x.tensor().log();
    let mut x = Param::new(Tensor::new(0.5f32));
    assert_contains(&error_message(Lbfgs::new().fixed_rate(1.0).step(&mut x, barrier)), &["finite"]);
    assert_eq!(x.tensor().item()?, 0.5);
    Lbfgs::new().step(&mut x, barrier)?;
    assert_near("minimum", &values(&x.tensor()), &[0.01], 1e-5, 0.);
    Ok(())
}

#[test]
fn an_average_leaves_its_model_alone_and_refuses_another() -> Result<()> {
    let mut model = vec![Param::new(Tensor::new([4f32, 8.]))];
    let mut average = Ema::new(&model, 0.5);
    let before = average.model()[0].tensor();
    model[0].set(&Tensor::zeros())?;
    average.update(&model)?;
    average.update(&model)?;
    assert_eq!(
        [&before, &average.model()[0].tensor(), &model[0].tensor()].map(values),
        [[4., 8.], [1., 2.], [0., 0.]]
    );
    let mask = Buffer::new(Tensor::new([0., f32::NEG_INFINITY]));
    let mut of_mask = Ema::new(&mask, 0.5);
    of_mask.update(&mask)?;
    assert_values(&of_mask.model().tensor(), &[0., f64::NEG_INFINITY]);
    model.push(Param::new(Tensor::zeros()));
    assert_contains(&error_message(average.update(&model)), &["nothing", "`1` of [2]"]);
    average.set_decay(1.5);
    assert_contains(&error_message(average.update(&model)), &["the decay"]);
    Ok(())
}
