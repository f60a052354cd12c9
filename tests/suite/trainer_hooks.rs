//! Hooks, early stopping, the best checkpoint and the moving average of a `Trainer`.

use shapewise::prelude::*;
use shapewise::train::TrainerState;

use crate::common::*;

type Point = Param<shape![]>;
type Targets = Tensor<shape![Batch]>;

fn targets(values: &[f32]) -> Batches<Targets> {
    Batches::new(Tensor::from_slice(values, [values.len()]).unwrap(), 1).unwrap()
}

/// Under SGD with a rate of 0.5, each step goes half the way to its target.
fn distance(point: &Point, target: &Targets) -> Tensor<shape![]> {
    (target - point.tensor()).square().mean_all() / 2.0
}

fn origin() -> Point {
    Param::new(Tensor::new(0.0))
}

fn trainer<'a>(
    point: &'a mut Point,
    optimizer: &'a mut Sgd,
    batches: &'a Batches<Targets>,
) -> Trainer<'a, Point, SgdRule, Targets> {
    Trainer::new(point, optimizer, batches).verbosity(Verbosity::Silent)
}

#[test]
fn hooks_see_each_step_and_epoch_and_can_steer_the_run() -> Result<()> {
    for is_compiled in [false, true] {
        let (mut point, mut optimizer, batches) = (origin(), Sgd::new(0.5), targets(&[8., 8.]));
        let (mut steps, mut epochs) = (Vec::new(), Vec::new());
        let run = trainer(&mut point, &mut optimizer, &batches)
            .epochs(9)
            .after_step(|state| {
                steps.push((state.steps(), state.loss(), state.gradient_norm().unwrap().item()?));
                if state.steps() == 3 {
                    state.stop();
                }
                Ok(())
            })
            .after_epoch(|state| {
                epochs.push((state.history().len(), state.loss(), state.model().tensor().item()?));
                state.set_learning_rate(state.learning_rate() / 2.0);
                state.model_mut().set(&Tensor::new(4.0))
            });
        let history = if is_compiled { run.fit_compiled(distance) } else { run.fit(distance) }?;
        assert_eq!(steps, [(1, 32.0, 8.0), (2, 8.0, 4.0), (3, 8.0, 4.0)]);
        assert_eq!((epochs, history.len()), (vec![(1, 20.0, 6.0)], 1));
        assert_values(&point.tensor(), &[5.0]);
    }
    Ok(())
}

#[test]
fn a_hook_that_fails_loses_no_step() -> Result<()> {
    let path = folder("failing_hook").join("run.safetensors");
    let batches = targets(&[8., 8., 8.]);
    let outcome = trainer(&mut origin(), &mut Sgd::new(0.5), &batches)
        .checkpoint(&path, 100)
        .after_step(|state| if state.steps() == 2 { Err(Error::custom("the disk is full")) } else { Ok(()) })
        .fit(distance);
    assert_eq!(error_message(outcome), "the disk is full");
    let mut point = origin();
    point.load_weights(&path)?;
    assert_values(&point.tensor(), &[6.0]);
    Ok(())
}

#[test]
fn a_run_stops_early_and_keeps_its_best_epoch_even_if_it_is_resumed() -> Result<()> {
    // The point goes through 8, 12, 14, 15 and on towards 16.
    let (batches, validation) = (targets(&[16.]), targets(&[12.5]));
    for interruptions in [&[][..], &[1, 3]] {
        let folder = folder("best_epoch");
        let mut history = History::new();
        for &epochs in interruptions.iter().chain(&[50, 60]) {
            history = trainer(&mut origin(), &mut Sgd::new(0.5), &batches)
                .epochs(epochs)
                .validate_on(&validation)
                .early_stopping(2)
                .keep_best(folder.join("best.safetensors"))
                .checkpoint(folder.join("last.safetensors"), 100)
                .fit(distance)?;
        }
        assert_eq!(history.get("validation_loss").unwrap(), [10.125, 0.125, 1.125, 3.125]);
        let (mut point, mut optimizer) = (origin(), Sgd::new(0.5));
        let progress =
            Checkpoint::open(folder.join("best.safetensors"))?.restore(&mut point, &mut optimizer)?;
        assert_eq!((progress.epoch, optimizer.steps(), point.tensor().item()?), (2, 2, 12.0));
    }
    Ok(())
}

#[test]
fn any_measure_can_choose_the_best_epoch() -> Result<()> {
    let batches = targets(&[16.]);
    let epochs = |name: &str, wants_highest: bool| {
        let (mut point, mut optimizer) = (origin(), Sgd::new(0.5));
        let run =
            trainer(&mut point, &mut optimizer, &batches).epochs(6).validate_on(&batches).early_stopping(2);
        // NaN in the first epoch, and then rising.
        let run = run.metric("root", |point, _| (point.tensor() - 9.0).sqrt());
        let run = if wants_highest { run.best_by_highest(name) } else { run.best_by_lowest(name) };
        run.fit(distance).map(|history| history.len())
    };
    assert_eq!([epochs("root", true)?, epochs("root", false)?, epochs("loss", false)?], [6, 4, 6]);
    assert_contains(&error_message(epochs("rot", true)), &["`rot`", "`root`"]);
    Ok(())
}

#[test]
fn an_average_is_validated_saved_and_resumed() -> Result<()> {
    let (batches, validation) = (targets(&[16.]), targets(&[8.]));
    let folder = folder("averaged");
    let (last, best) = (folder.join("last.safetensors"), folder.join("best.safetensors"));
    let run = |epochs| {
        let (mut point, mut optimizer) = (origin(), Sgd::new(0.5).momentum(1e-30));
        let mut average = Ema::new(&point, 0.5);
        let run = trainer(&mut point, &mut optimizer, &batches).epochs(epochs).validate_on(&validation);
        let history = run.ema(&mut average).checkpoint(&last, 100).keep_best(&best).fit_compiled(distance)?;
        Ok::<_, Error>((history.get("validation_loss").unwrap(), average.model().tensor().item()?))
    };
    run(1)?;
    // The point is 8, 12 and 14, and so its average 4, 8 and 11.
    assert_eq!(run(3)?, (vec![8.0, 0.0, 4.5], 11.0));
    for (path, expected) in [(&last, (14.0, 3)), (&best, (8.0, 2))] {
        let (mut point, mut optimizer) = (origin(), Sgd::new(0.5).momentum(0.1));
        Checkpoint::open(path)?.restore(&mut point, &mut optimizer)?;
        assert_eq!((point.tensor().item()?, optimizer.steps()), expected);
    }
    let without = trainer(&mut origin(), &mut Sgd::new(0.5), &batches).checkpoint(&last, 100).fit(distance);
    assert_contains(&error_message(without), &["moving average", "`ema`"]);

    // One that joins a run begins at its weights.
    let (mut point, mut optimizer) = (origin(), Sgd::new(0.5).momentum(1e-30));
    let mut average = Ema::new(&point, 0.5);
    trainer(&mut point, &mut optimizer, &batches)
        .epochs(3)
        .ema(&mut average)
        .checkpoint(&best, 100)
        .fit(distance)?;
    assert_values(&average.model().tensor(), &[10.0]);
    Ok(())
}

#[test]
fn a_resumed_run_sets_its_rate_again_before_the_first_step() -> Result<()> {
    let (path, batches) = (folder("hook_at_start").join("run"), targets(&[64.]));
    let halve = |state: &mut TrainerState<Point>| {
        state.set_learning_rate(0.5f64.powi(1 + state.history().len() as i32));
        Ok(())
    };
    let mut point = origin();
    for epochs in [2, 3] {
        let mut optimizer = Sgd::new(0.5);
        let run = trainer(&mut point, &mut optimizer, &batches).epochs(epochs).checkpoint(&path, 100);
        run.on_start(halve).after_epoch(halve).fit(distance)?;
    }
    // A half, a quarter and an eighth of the way.
    assert_values(&point.tensor(), &[43.0]);
    Ok(())
}

#[test]
fn a_run_that_dies_is_resumed_no_earlier_than_its_best_epoch() -> Result<()> {
    let (folder, batches) = (folder("best_then_killed"), targets(&[8.]));
    let (mut point, mut optimizer) = (origin(), Sgd::new(0.5));
    let run = trainer(&mut point, &mut optimizer, &batches).epochs(9).checkpoint(folder.join("last"), 100);
    let run = run.keep_best(folder.join("best")).after_step(|state| {
        assert!(state.steps() < 4, "killed");
        Ok(())
    });
    assert_contains(&panic_message(|| run.fit(distance)), &["killed"]);
    let mut point = origin();
    point.load_weights(folder.join("last"))?;
    assert_values(&point.tensor(), &[7.0]);
    Ok(())
}

#[test]
fn a_resumed_average_has_the_checkpoints_narrow_weights() -> Result<()> {
    let (path, batches) = (folder("averaged_bf16").join("run"), targets(&[8.]));
    let run = |seed, precision, epochs| {
        let mut model = (origin(), Linear::<2, 2>::new(&mut Rng::new(seed)));
        model.1.set_precision(precision)?;
        let (mut average, mut optimizer) = (Ema::new(&model, 0.5), Sgd::new(0.5));
        let run = Trainer::new(&mut model, &mut optimizer, &batches).verbosity(Verbosity::Silent);
        run.epochs(epochs).ema(&mut average).checkpoint(&path, 100).fit(|model, y| distance(&model.0, y))?;
        Ok::<_, Error>(weights(&average.model().1))
    };
    let first = run(0, Precision::BF16, 1)?;
    assert_eq!(run(1, Precision::BF16, 2)?, first);
    assert_eq!(run(2, Precision::F32, 3)?, first);
    Ok(())
}

#[test]
fn an_infinite_loss_does_not_hide_those_of_later_steps() -> Result<()> {
    let (batches, mut losses) = (targets(&[f32::INFINITY, 1., 2., 4.]), Vec::new());
    trainer(&mut origin(), &mut Sgd::new(0.0), &batches)
        .accumulate(2)
        .after_step(|state| {
            losses.push(state.loss());
            Ok(())
        })
        .fit(|point, target| point.tensor() + target.sum_all())?;
    assert_eq!(losses, [f64::INFINITY, 3.0]);
    Ok(())
}
