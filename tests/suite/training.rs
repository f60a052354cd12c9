//! Initializers, buffers, freezing, batches and the training loop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use shapewise::Profile;
use shapewise::prelude::*;

use crate::common::*;

#[test]
fn initializers_have_their_variance_and_bounds() {
    // A fan-in of 50 * 4 and a fan-out of 150 * 4.
    for (init, mean, variance, bound) in [
        (Init::Zeros, 0., 0., Some(0.)),
        (Init::Ones, 1., 0., Some(1.)),
        (Init::Normal(0.5), 0., 0.25, None),
        (Init::XavierUniform, 0., 2. / 800., Some((6f64 / 800.).sqrt())),
        (Init::XavierNormal, 0., 2. / 800., None),
        (Init::HeUniform, 0., 2. / 200., Some((6f64 / 200.).sqrt())),
        (Init::HeNormal, 0., 2. / 200f64, None),
    ] {
        let (name, rng) = (format!("{init:?}"), &mut Rng::new(3));
        let layer = Conv2d::<50, 150, 2>::new(rng).init(init, rng);
        let w = layer.weight.tensor();
        assert_near(&name, &values(&w.mean_all()), &[mean], 0.03 * variance.sqrt(), 0.);
        assert_near(&name, &values(&w.var_all(0)), &[variance], 0., 0.03);
        let largest = values(&w.abs().max_all());
        match bound {
            Some(bound) => assert_near(&name, &largest, &[bound], 0., 1e-3),
            None => assert!(largest[0] > 3. * variance.sqrt(), "{name} has no tails"),
        }
        assert_values(&layer.bias.unwrap().tensor(), &[0.; 150]);
    }
}

#[test]
fn a_summary_lists_paths_shapes_and_counts() {
    let mut layer = Linear::<20, 3>::new(&mut Rng::new(0));
    layer.bias.set_frozen(true);
    let twin = layer.weight.tie();
    let expected = "\
path            shape    count
0.weight        [3, 20]     60  tied to 2
0.bias          [3]          3  frozen
1.weight        [3]          3
1.bias          [3]          3
1.running_mean  [3]          3  buffer
1.running_var   [3]          3  buffer
69 parameters: 66 trainable, 3 frozen; 6 in buffers";
    assert_eq!((layer, BatchNorm::<Const<3>>::new(), twin).summary(), expected);
}

#[test]
fn running_statistics_move_once_for_each_batch_of_a_step_that_is_taken() -> Result<()> {
    let (mut norm, mut optimizer) = (BatchNorm::<One>::new().momentum(0.5), Sgd::new(0.));
    let batch = |mean: f32| Tensor::new([[mean - 1.], [mean + 1.]]);
    let grads = |norm: &BatchNorm<One>, mean| {
        value_and_grad(norm, |norm| recompute(|| norm.forward(&batch(mean))).square().sum_all()).1
    };
    let statistics = |norm: &BatchNorm<One>| {
        [&norm.running_mean, &norm.running_var].map(|buffer| values(&buffer.tensor())[0])
    };

    norm.forward(&batch(100.)).eval()?;
    grads(&norm, 100.).eval()?;
    let mut refused = grads(&norm, 100.);
    refused.scale(f64::NAN);
    assert!(matches!(optimizer.step(&mut norm, refused), Err(Error::NonFiniteGradients { .. })));
    assert_eq!(statistics(&norm), [0., 1.]);

    let mut sum = grads(&norm, 8.);
    sum.eval().and_then(|()| sum.accumulate(grads(&norm, 2.)))?;
    optimizer.step(&mut norm, sum)?;
    assert_eq!(statistics(&norm), [3., 1.75]);

    // Frozen, it has no gradient that could show the NaN. And its forward pass may run on another thread.
    norm.set_frozen(true);
    let refused = grads(&norm, f32::NAN);
    assert!(matches!(optimizer.step(&mut norm, refused), Err(Error::NonFiniteGradients { .. })));
    let (_, elsewhere) = value_and_grad(&norm, |norm| with_threads(1, || norm.forward(&batch(5.)).sum_all()));
    optimizer.step(&mut norm, elsewhere)?;
    assert_eq!(statistics(&norm), [4., 1.875]);
    assert_contains(
        &panic_message(|| norm.forward(&Tensor::new([[1f32]]))),
        &["2 values a channel", "[1, 1]"],
    );
    Ok(())
}

#[test]
fn a_frozen_part_costs_no_gradient_and_never_changes() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut model =
        (Linear::<8, 8>::new(rng), Tanh, Linear::<8, 8>::new(rng), Tanh, Linear::<8, 2>::new(rng));
    let (x, mut optimizer) = (normal(&[4, 8], rng), AdamW::new(0.1).weight_decay(0.5));
    // The forward pass has three products. A trained layer adds one, and so does each that a gradient passes through.
    for (frozen, products) in
        [([false; 3], 8), ([true, true, false], 4), ([false, true, true], 6), ([true; 3], 3)]
    {
        let layers: [&mut dyn Module; 3] = [&mut model.0, &mut model.2, &mut model.4];
        layers.into_iter().zip(frozen).for_each(|(layer, frozen)| layer.set_frozen(frozen));
        let before = weights(&model);
        let (_, grads) = value_and_grad(&model, |model| model.forward(&x).square().sum_all());
        let (result, profile) = Profile::record(|| optimizer.step(&mut model, grads));
        result?;
        let matmuls = profile.kernels().into_iter().filter(|kernel| kernel.name.starts_with("matmul"));
        assert_eq!(matmuls.map(|kernel| kernel.calls).sum::<usize>(), products, "{frozen:?}");
        let unchanged: Vec<bool> =
            before.chunks(2).zip(weights(&model).chunks(2)).map(|(a, b)| a == b).collect();
        assert_eq!(unchanged, frozen);
    }
    Ok(())
}

#[test]
fn a_group_takes_whole_parts_of_paths_and_a_misspelt_one_is_refused() {
    let changed = |pattern: &str| -> Result<Vec<String>> {
        let mut model = Gpt::new(0., 0);
        let (before, (_, grads)) = (weights(&model), value_and_grad(&model, |model| model.loss(&text(1, 4))));
        Sgd::new(0.).group(ParamGroup::new([pattern]).learning_rate(1.)).step(&mut model, grads)?;
        let pairs = model.parameters().into_iter().zip(before);
        Ok(pairs
            .filter(|((_, param), old)| bits(&param.tensor()) != *old)
            .map(|((path, _), _)| path)
            .collect())
    };
    assert_eq!(changed("head").unwrap(), ["head.weight", "head.bias"]);
    assert_eq!(
        changed("*.1.*_norm.w*").unwrap(),
        ["decoder.blocks.1.attn_norm.weight", "decoder.blocks.1.mlp_norm.weight"]
    );
    assert_eq!(changed("decoder.blocks.0.attn").unwrap().len(), 4);
    for pattern in ["hea", "weight", "head.*head"] {
        assert_contains(
            &error_message(changed(pattern)),
            &[pattern, "matches no parameter", "`tokens.weight`"],
        );
    }
}

type Examples = (Tensor<shape![Batch, 2]>, Tensor<shape![Batch, 1]>);

/// Rows `[i, sin i]` with the target `i`.
fn examples(count: usize) -> Examples {
    let y = Tensor::arange_sized(sizes![Batch::size(count), 1]);
    (y.cat::<1, _>(&y.sin()).fit(), y)
}

fn order(batches: impl Iterator<Item = Result<Examples>>) -> Vec<Vec<f64>> {
    let rows = |(x, y): Examples| {
        Some(values(&y)).filter(|y| *y == values(&x.at::<1>(0))).expect("rows stay together")
    };
    batches.map(|batch| rows(batch.unwrap())).collect()
}

#[test]
fn batches_hold_each_example_once_in_a_seeded_order() -> Result<()> {
    let plain = Batches::new(examples(5), 2)?;
    assert_eq!(order(plain.epoch(3)), [&[0., 1.][..], &[2., 3.], &[4.]]);
    assert_eq!(order(plain.only_full().epoch(0)), [[0., 1.], [2., 3.]]);

    let shuffled = |seed| Batches::new(examples(50), 8).unwrap().shuffled(seed);
    let first = order(shuffled(1).epoch(0));
    let mut all = first.concat();
    all.sort_by(f64::total_cmp);
    assert_eq!((all, first[6].len()), ((0..50).map(f64::from).collect(), 2));
    assert_eq!(order(shuffled(1).epoch_from(0, 4)), first[4..]);
    assert!(order(shuffled(1).epoch(1)) != first && order(shuffled(2).epoch(0)) != first);
    // Stored checkpoints rely on it. This is a Fisher-Yates shuffle on splitmix64, worked out in Python.
    assert_eq!(order(Batches::new(examples(6), 6)?.shuffled(1).epoch(2)), [[5.0, 1.0, 0.0, 4.0, 2.0, 3.0]]);

    assert_contains(&error_message(Batches::new(examples(5), 0)), &["the batch size must be at least 1"]);
    assert_contains(
        &error_message(Batches::new((examples(5).0, examples(4).1), 2)),
        &["[Batch=5, 2] and [Batch=4, 1]"],
    );
    assert_contains(
        &error_message(Batches::new(Tensor::new([1f32, 2.]), 2)),
        &["[2] must be a run-time dim"],
    );
    Ok(())
}

#[test]
fn a_dataset_gets_new_random_numbers_for_each_batch_and_the_same_on_resuming() {
    struct Noise;
    impl Dataset for Noise {
        type Batch = u64;

        fn count(&self) -> Result<usize> {
            Ok(3)
        }

        fn batch(&self, _: &[usize], rng: &mut Rng) -> Result<u64> {
            Ok(rng.next_u64())
        }
    }
    let draws = |seed, epoch, first| -> Vec<u64> {
        Batches::new(Noise, 1).unwrap().shuffled(seed).epoch_from(epoch, first).map(Result::unwrap).collect()
    };
    assert_eq!(draws(0, 1, 1), draws(0, 1, 0)[1..]);
    let all: std::collections::BTreeSet<u64> =
        [draws(0, 0, 0), draws(0, 1, 0), draws(1, 0, 0)].concat().into_iter().collect();
    assert_eq!(all.len(), 9);
}

type Net = (Linear<2, 8>, Dropout, Linear<8, 1>);

fn net(dropout: f64) -> Net {
    let rng = &mut Rng::new(0);
    (Linear::new(rng), Dropout::new(dropout, rng), Linear::new(rng))
}

fn loss(model: &Net, (x, y): &Examples) -> Tensor<shape![]> {
    mse_loss(&model.forward(x), y)
}

#[test]
fn the_loop_does_what_a_hand_written_one_does_and_logs_it() -> Result<()> {
    let (folder, training, held_out) =
        (folder("loop"), Batches::new(examples(10), 4)?.shuffled(0), Batches::new(examples(7), 5)?);
    let (mut model, mut by_hand, mut expected) = (net(0.3), net(0.3), Vec::new());
    let mut optimizer = Adam::new(0.05);
    for epoch in 0..3 {
        let mut total = 0.;
        for batch in training.epoch(epoch) {
            let (value, grads) = value_and_grad(&by_hand, |model| loss(model, batch.as_ref().unwrap()));
            optimizer.step(&mut by_hand, grads)?;
            total += f64::from(value.item()?) * batch?.1.len() as f64;
        }
        by_hand.set_training(false);
        expected.push([total / 10., loss(&by_hand, &examples(7)).item()?.into()]);
        by_hand.set_training(true);
    }
    let history = Trainer::new(&mut model, &mut Adam::new(0.05), &training)
        .epochs(3)
        .validate_on(&held_out)
        .metric("mean, \"quoted\"", |_, (_, y)| y.mean_all())
        .csv(folder.join("log.csv"))
        .svg(folder.join("log.svg"))
        .verbosity(Verbosity::Silent)
        .fit(loss)?;
    assert_eq!(weights(&model), weights(&by_hand));
    for (column, name) in ["loss", "validation_loss"].into_iter().enumerate() {
        assert_near(
            name,
            &history.get(name).unwrap(),
            &expected.iter().map(|row| row[column]).collect::<Vec<_>>(),
            0.,
            1e-6,
        );
    }
    let [csv, svg] = ["log.csv", "log.svg"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap());
    let last = format!("3,{},0.05,{},3", expected[2][0], history.get("validation_loss").unwrap()[2]);
    assert_eq!(
        csv.lines().step_by(3).collect::<Vec<_>>(),
        [r#"epoch,loss,learning_rate,validation_loss,"mean, ""quoted""""#, &last]
    );
    assert_contains(&svg, &["<svg", "validation_loss", "</svg>"]);
    assert_eq!(svg.matches("<circle").count(), 6);
    Ok(())
}

#[test]
fn a_chart_is_drawn_of_any_history() -> Result<()> {
    let path = folder("charts").join("log.svg");
    for (losses, points) in
        [(&[][..], 0), (&[0.], 1), (&[f64::NAN, 1e30, f64::INFINITY, -1e-30], 2), (&[-5., -5.], 2)]
    {
        let mut history = History::new();
        losses.iter().for_each(|&loss| history.push([("loss", loss)]));
        history.save_svg(&path)?;
        assert_eq!(std::fs::read_to_string(&path).unwrap().matches("<circle").count(), points);
    }
    Ok(())
}

#[test]
fn accumulated_batches_equal_one_large_batch() -> Result<()> {
    let trained = |batch_size, accumulated| -> Result<Vec<f64>> {
        let (mut model, mut optimizer, batches) =
            (net(0.), Sgd::new(0.001), Batches::new(examples(14), batch_size)?);
        Trainer::new(&mut model, &mut optimizer, &batches)
            .accumulate(accumulated)
            .verbosity(Verbosity::Silent)
            .fit(loss)?;
        assert_eq!(optimizer.steps(), 2);
        Ok(values(&model.0.weight.tensor()))
    };
    assert_near("weights", &trained(3, 3)?, &trained(9, 1)?, 1e-6, 0.);
    Ok(())
}

#[test]
fn a_loop_that_is_stopped_anywhere_goes_on_bit_for_bit() -> Result<()> {
    let (path, batches) = (folder("stopped").join("run"), Batches::new(examples(10), 4)?.shuffled(0));
    let run = |batches: &Batches<Examples>, every: u64, stop_after: usize, crash: bool| {
        let (stop, steps) = (AtomicBool::new(false), AtomicUsize::new(1));
        let (mut model, mut optimizer) =
            (net(0.3), Sgd::new(0.001).momentum(0.9).schedule(Schedule::cosine(9, 0.)));
        let trainer =
            Trainer::new(&mut model, &mut optimizer, batches).epochs(3).verbosity(Verbosity::Silent);
        let history = trainer.checkpoint(&path, every).stop_on(&stop).fit(|model, batch| {
            stop.store(steps.fetch_add(1, Relaxed) == stop_after, Relaxed);
            loss(model, batch) * if crash && stop.load(Relaxed) { f32::NAN } else { 1. }
        });
        history.map(|history| (history, weights(&model), steps.into_inner() - 1))
    };
    let (history, expected, _) = run(&batches, 100, 0, false)?;
    for (stop_after, crash) in (1..9).flat_map(|steps| [(steps, false), (steps, true)]) {
        std::fs::remove_file(&path).unwrap();
        assert_eq!(run(&batches, 2, stop_after, crash).is_err(), crash);
        let saved = if crash { (stop_after - 1) / 2 * 2 } else { stop_after };
        if saved == 4 {
            let other = Batches::new(examples(10), 5)?;
            assert_contains(
                &error_message(run(&other, 2, 0, false)),
                &["batches of 4, shuffled with the seed 0", "batches of 5"],
            );
        }
        assert_eq!(run(&batches, 2, 0, false)?, (history.clone(), expected.clone(), 9 - saved));
    }
    Ok(())
}

#[test]
fn a_loop_that_cannot_work_says_so_before_it_trains() -> Result<()> {
    let (folder, some, none) =
        (folder("hopeless"), Batches::new(examples(4), 2)?, Batches::new(examples(0), 2)?);
    std::fs::write(folder.join("notes.txt"), "my notes, and no checkpoint").unwrap();
    type Loop<'a> = Trainer<'a, Net, SgdRule, Examples>;
    let refusal = |batches, configure: &dyn Fn(Loop) -> Loop| {
        let (mut model, mut optimizer) = (net(0.), Sgd::new(0.1));
        let message = error_message(configure(Trainer::new(&mut model, &mut optimizer, batches)).fit(loss));
        assert_eq!(optimizer.steps(), 0);
        message
    };
    assert_contains(&refusal(&none, &|it| it), &["training batches must be at least 1"]);
    assert_contains(&refusal(&some, &|it| it.metric("loss again", loss)), &["`loss again`", "`validate_on`"]);
    assert_contains(
        &refusal(&some, &|it| it.keep_best(folder.join("notes.txt/best"))),
        &["cannot write", "notes.txt/best: Not a directory"],
    );
    assert_contains(&refusal(&some, &|it| it.csv(&folder)), &["cannot write", "hopeless"]);
    assert_contains(
        &refusal(&some, &|it| it.checkpoint(folder.join("notes.txt"), 5)),
        &["notes.txt: it is not a safetensors"],
    );
    Ok(())
}
