//! Compiled training and decoding steps, against the loops that build their graph each time.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shapewise::nn::DecodeStep;
use shapewise::optim::RmsProp;
use shapewise::prelude::*;
use shapewise::train::TrainStep;

use crate::common::*;

type Examples = (Tensor<shape![Batch, 3]>, Tensor<shape![Batch, 1]>);
type Net = (Linear<3, 8>, BatchNorm<Const<8>>, Tanh, Dropout, Linear<8, 1>);

fn net() -> Net {
    let rng = &mut Rng::new(0);
    (Linear::new(rng), BatchNorm::new(), Tanh, Dropout::new(0.3, rng), Linear::new(rng))
}

fn examples(count: usize, seed: u64) -> Examples {
    let x = Tensor::<_>::normal_sized(sizes![Batch::size(count), 3], &mut Rng::new(seed));
    (x.clone(), x.prod_keep::<-1>())
}

fn loss(model: &Net, (x, y): &Examples) -> Tensor<shape![]> {
    mse_loss(&model.forward(x), y)
}

/// The bytes of a checkpoint, which holds weights, buffers, random streams and the optimizer's state.
fn state(name: &str, model: &impl Module, optimizer: &Optimizer<impl UpdateRule>) -> Vec<u8> {
    let path = folder(name).join("state");
    Checkpoint::save(&path, model, optimizer, &Progress::new(Rng::new(0))).unwrap();
    std::fs::read(path).unwrap()
}

fn by_hand<M: Module>(
    model: &mut M,
    optimizer: &mut Optimizer<impl UpdateRule>,
    loss: impl FnOnce(&M) -> Tensor<shape![]>,
) -> Result<Vec<u32>> {
    let (value, grads) = value_and_grad(model, loss);
    optimizer.step(model, grads).map(|()| bits(&value))
}

/// Its update depends on the step count in a way that no replay could guess.
struct Alternating;

impl UpdateRule for Alternating {
    fn name(&self) -> &str {
        "alternating"
    }

    fn initial_state(&self, sizes: &[usize]) -> Vec<(&'static str, DynTensor)> {
        vec![("last", Tensor::zeros_sized(Sizes::any(sizes)))]
    }

    fn update(
        &self,
        step: &Step,
        weights: &DynTensor,
        gradient: &DynTensor,
        state: &mut [DynTensor],
    ) -> DynTensor {
        let last = std::mem::replace(&mut state[0], gradient.clone());
        let direction = if step.count.is_multiple_of(2) { gradient + last } else { gradient.clone() };
        weights - direction * step.learning_rate as f32
    }
}

#[test]
fn each_rule_gives_the_bits_of_the_ordinary_loop() -> Result<()> {
    fn check<R: UpdateRule>(new: impl Fn() -> Optimizer<R>) -> Result<()> {
        let optimizer = || {
            let biases = ParamGroup::new(["*.bias"]).learning_rate(0.003).weight_decay(0.);
            new().schedule(Schedule::cosine(9, 0.1).warm_up(3)).weight_decay(0.05).group(biases)
        };
        let ([mut model, mut expected], [mut compiled, mut ordinary]) =
            ([net(), net()], [optimizer(), optimizer()]);
        let mut step = TrainStep::new(&mut model, &mut compiled, loss);
        for (turn, count) in [5, 5, 5, 7, 5, 7, 2, 5, 5].into_iter().enumerate() {
            if turn == 6 {
                step.set_learning_rate(0.02);
                ordinary.set_learning_rate(0.02);
            }
            let batch = examples(count, turn as u64);
            assert_eq!(
                bits(&step.call(&batch)?),
                by_hand(&mut expected, &mut ordinary, |model| loss(model, &batch))?
            );
        }
        assert!(state("steps_rules", &model, &compiled) == state("steps_rules", &expected, &ordinary));
        assert_ne!(weights(&model), weights(&net()));
        Ok(())
    }
    check(|| Sgd::new(0.05))?;
    check(|| Sgd::new(0.05).nesterov(0.9).clip_value(0.1))?;
    check(|| Adam::new(0.01))?;
    check(|| AdamW::new(0.01).clip_norm(0.5))?;
    check(|| RmsProp::new(0.01).momentum(0.5).centered())?;
    check(|| Optimizer::with_rule(Alternating, 0.05).clip_norm(0.5))
}

#[test]
fn a_transformer_with_dropout_gives_those_bits_on_every_device() -> Result<()> {
    for device in devices() {
        let [mut model, mut expected] = [(); 2].map(|()| Gpt::new(0.2, 0));
        model.to_device(device).and_then(|()| expected.to_device(device))?;
        let [mut compiled, mut ordinary] = [(); 2].map(|()| AdamW::new(0.01).clip_norm(1.));
        let mut step = TrainStep::new(&mut model, &mut compiled, Gpt::loss);
        let (ids, next) = text(2, 9);
        let batch = (on(device, &ids), on(device, &next));
        for _ in 0..3 {
            assert_eq!(
                bits(&step.call(&batch)?),
                by_hand(&mut expected, &mut ordinary, |model| model.loss(&batch))?
            );
        }
        assert_eq!(weights(&model), weights(&expected), "{device}");
    }
    Ok(())
}

#[test]
fn its_closure_runs_twice_for_each_set_of_sizes_and_results_outlive_later_calls() -> Result<()> {
    let (mut w, mut optimizer, runs) = (Param::new(Tensor::new(1f32)), Sgd::new(0.125), AtomicUsize::new(0));
    let old = w.tensor();
    let mut step = TrainStep::with_results(&mut w, &mut optimizer, |w, x: &Tensor<shape![Batch]>| {
        runs.fetch_add(1, Relaxed);
        ((x * w.tensor()).sum_all(), (w.tensor(), x.clone()))
    });
    let mut results = Vec::new();
    for count in [1, 2, 1, 2, 1] {
        results.push(step.call(Tensor::ones_sized(sizes![Batch::size(count)]))?);
    }
    assert_eq!(runs.load(Relaxed), 4);
    let seen: Vec<_> = results.iter().map(|(w, x)| (values(w)[0], values(x).len())).collect();
    assert_eq!(seen, [(1., 1), (0.875, 2), (0.625, 1), (0.5, 2), (0.25, 1)]);
    assert_eq!([values(&old), values(&w.tensor())], [[1.], [0.125]]);
    Ok(())
}

#[test]
fn accumulated_gradients_give_those_bits_and_go_stale_alike() -> Result<()> {
    let ([mut model, mut expected], [mut compiled, mut ordinary]) =
        ([net(), net()], [(); 2].map(|()| Adam::new(0.01)));
    let mut step = TrainStep::new(&mut model, &mut compiled, loss);
    for turn in 0..3 {
        let halves = [examples(4, turn), examples(4, 10 + turn)];
        let [mut sum, second] = halves.each_ref().map(|half| step.gradients(half).unwrap().1);
        sum.accumulate(second)?;
        step.apply(sum)?;
        let [mut sum, second] =
            halves.each_ref().map(|half| value_and_grad(&expected, |model| loss(model, half)).1);
        sum.accumulate(second)?;
        ordinary.step(&mut expected, sum)?;
    }
    assert!(state("steps_sums", step.model(), step.optimizer()) == state("steps_sums", &expected, &ordinary));
    let (_, stale) = step.gradients(examples(4, 0))?;
    step.call(examples(4, 0))?;
    assert!(matches!(step.apply(stale), Err(Error::StaleGradients { .. })));
    Ok(())
}

#[test]
fn a_refused_step_changes_what_it_changes_in_the_ordinary_loop() -> Result<()> {
    let ([mut model, mut expected], [mut compiled, mut ordinary]) =
        ([net(), net()], [(); 2].map(|()| AdamW::new(0.01)));
    let mut step = TrainStep::new(&mut model, &mut compiled, loss);
    // The first step is refused too, before there is any state.
    for (turn, is_bad) in [true, false, false, true, false].into_iter().enumerate() {
        let (x, y) = examples(4, turn as u64);
        let (batch, before) = ((x, if is_bad { y * f32::NAN } else { y }), weights(step.model()));
        let got = step.call(&batch).map(|loss| bits(&loss));
        assert_eq!(matches!(got, Err(Error::NonFiniteGradients { .. })), is_bad);
        assert_eq!(weights(step.model()) == before, is_bad);
        let wanted = by_hand(&mut expected, &mut ordinary, |model| loss(model, &batch));
        assert_eq!(got.map_err(|error| error.to_string()), wanted.map_err(|error| error.to_string()));
        assert!(
            state("steps_refused", step.model(), step.optimizer())
                == state("steps_refused", &expected, &ordinary)
        );
    }
    step.set_learning_rate(f64::NAN);
    assert_contains(&error_message(step.call(examples(4, 0))), &["learning rate"]);
    assert_eq!(step.optimizer().steps(), 3);
    Ok(())
}

#[test]
fn an_index_out_of_range_is_an_error_after_which_it_goes_on() -> Result<()> {
    let (mut model, mut optimizer) = (Gpt::new(0., 0), Adam::new(0.01));
    let mut step = TrainStep::new(&mut model, &mut optimizer, Gpt::loss);
    let (ids, next) = text(2, 5);
    let first = step.call((&ids, &next))?.item()?;
    let before = weights(step.model());
    assert_contains(&error_message(step.call((&ids + 11, &next))), &["11"]);
    assert_eq!(weights(step.model()), before);
    assert!(step.call((&ids, &next))?.item()? < first);
    Ok(())
}

#[test]
fn it_resumes_from_a_checkpoint_and_follows_changes_to_the_model() -> Result<()> {
    let path = folder("steps_resumed").join("checkpoint");
    let change = |model: &mut Net, turn: u64| match turn {
        2 => model.0.set_frozen(true),
        4 => model.set_training(false),
        _ => {}
    };
    let (mut expected, mut ordinary) = (net(), Adam::new(0.01));
    for turn in 0..6 {
        change(&mut expected, turn);
        by_hand(&mut expected, &mut ordinary, |model| loss(model, &examples(4, turn)))?;
    }
    for turns in [0..1, 1..6] {
        let (mut model, mut optimizer) = (net(), Adam::new(0.01));
        if path.exists() {
            Checkpoint::open(&path)?.restore(&mut model, &mut optimizer)?;
        }
        let mut step = TrainStep::new(&mut model, &mut optimizer, loss);
        for turn in turns {
            change(step.model_mut(), turn);
            step.call(examples(4, turn))?;
        }
        Checkpoint::save(&path, step.model(), step.optimizer(), &Progress::new(Rng::new(0)))?;
    }
    assert!(std::fs::read(path).unwrap() == state("steps_unbroken", &expected, &ordinary));
    Ok(())
}

#[test]
fn it_reads_the_present_weights_of_a_model_that_it_only_borrows() -> Result<()> {
    let mut target = Param::new(Tensor::new(1f32));
    let (tied, mut w, mut optimizer) = (target.tie(), Param::new(Tensor::new(0f32)), Sgd::new(0.));
    let mut step =
        TrainStep::new(&mut w, &mut optimizer, |w, x: &Tensor<shape![]>| w.tensor() + tied.tensor() * x);
    assert_eq!(step.call(Tensor::new(2f32))?.item()?, 2.);
    target.set(&Tensor::new(5f32))?;
    assert_eq!(step.call(Tensor::new(2f32))?.item()?, 10.);
    Ok(())
}

#[test]
fn a_closure_that_a_replay_would_get_wrong_is_an_error() {
    type Number = Tensor<shape![]>;
    let refusal = |loss: &(dyn Fn(&Param<shape![]>, &Number) -> Number + Sync)| {
        let (mut w, mut optimizer) = (Param::new(Tensor::new(1f32)), Sgd::new(0.5));
        let result = TrainStep::new(&mut w, &mut optimizer, loss).call(Tensor::new(2f32));
        assert!(matches!(result, Err(Error::NotCompilable { .. })), "{result:?}");
        assert_eq!(optimizer.steps(), 0);
        error_message(result)
    };
    let read = |x: &Number| x.item().unwrap_or(0.);
    assert_contains(&refusal(&|w, x| w.tensor() * read(x)), &["reads a value"]);
    assert_contains(
        &refusal(&|w, x| if read(&w.tensor()) > 0. { w.tensor() } else { x.clone() }),
        &["reads a value"],
    );

    let (counter, rng) = (AtomicUsize::new(0), Mutex::new(Rng::new(0)));
    assert_contains(&refusal(&|w, _| w.tensor() * counter.fetch_add(1, Relaxed) as f32), &["another graph"]);
    assert_contains(
        &refusal(&|w, _| w.tensor() * Number::normal(&mut rng.lock().unwrap())),
        &["another graph"],
    );
    assert_contains(
        &refusal(&|w, _| w.tensor() * Tensor::new(rng.lock().unwrap().normal() as f32)),
        &["another graph"],
    );
    let sets = |w: &Param<shape![]>, _: &Number| {
        w.tie().set(&Tensor::new(1f32)).unwrap();
        w.tensor()
    };
    assert_contains(&refusal(&sets), &["sets a parameter"]);
}

#[test]
fn a_closure_that_goes_stale_is_an_error_at_the_next_check() -> Result<()> {
    type Numbers = Tensor<shape![Batch]>;
    let ones = |count| Numbers::ones_sized(sizes![Batch::size(count)]);
    // With 35 sizes in turn, no graph has its own fourth call before the step's 64th.
    for (changed_after, sizes, checked_at) in
        [(1, 1, 4), (4, 1, 8), (16, 1, 32), (32, 1, 64), (64, 1, 128), (40, 35, 64)]
    {
        let (mut w, mut optimizer, beta) = (Param::new(Tensor::new(1f32)), Sgd::new(0.), AtomicUsize::new(1));
        let mut train = TrainStep::new(&mut w, &mut optimizer, |w, x: &Numbers| {
            x.mean_all() * w.tensor() * beta.load(Relaxed) as f32
        });
        let table = Mutex::new(Tensor::new(1f32));
        let mut decode =
            DecodeStep::new(|_: &mut Option<KvCache>, x: &Numbers| x.mean_all() * &*table.lock().unwrap());
        for call in 1..=checked_at + 1 {
            let x = ones(1 + call % sizes);
            for result in [train.call(&x), decode.call(&mut None, &x)] {
                match result {
                    Err(error) if call == checked_at => {
                        assert_contains(&error.to_string(), &["another graph now"])
                    }
                    result => assert_eq!(result?.item()?, if call < checked_at { 1. } else { 10. }, "{call}"),
                }
            }
            if call == changed_after {
                beta.store(10, Relaxed);
                *table.lock().unwrap() = Tensor::new(10.);
            }
        }
        assert_eq!(optimizer.steps(), checked_at as u64);
    }
    Ok(())
}

#[test]
fn a_step_follows_a_captured_model_that_is_replaced_or_switched() -> Result<()> {
    let target = |value: f32| (Param::new(Tensor::new(value)), Dropout::new(1., &mut Rng::new(0)));
    let (shared, x) = (Mutex::new(target(1.)), Tensor::new(0f32));
    let (mut w, mut optimizer) = (Param::new(Tensor::new(0f32)), Sgd::new(0.));
    let mut step = TrainStep::new(&mut w, &mut optimizer, |w, _: &Tensor<shape![]>| {
        let (number, dropout) = &*shared.lock().unwrap();
        w.tensor() + number.tensor() + dropout.forward(&Tensor::new(100f32))
    });
    assert_eq!(step.call(&x)?.item()?, 1.);
    *shared.lock().unwrap() = target(2.);
    assert_eq!(step.call(&x)?.item()?, 2.);
    shared.lock().unwrap().set_training(false);
    assert_eq!(step.call(&x)?.item()?, 102.);
    Ok(())
}

#[test]
fn a_step_draws_from_its_rng_as_the_ordinary_loop_does_and_resumes() -> Result<()> {
    fn noisy(model: &Net, (x, y): &Examples, rng: &mut Rng) -> (Tensor<shape![]>, Tensor<shape![]>) {
        let noise = Tensor::normal_sized(x.sizes(), rng) * Tensor::<shape![]>::uniform(rng);
        let loss = loss(model, &(x + noise, y.clone()));
        (loss.clone(), loss)
    }
    let path = folder("steps_rng").join("checkpoint");
    let (mut expected, mut ordinary, mut rng) = (net(), Adam::new(0.01), Rng::new(5));
    for turns in [0..5, 5..10] {
        let (mut model, mut optimizer, mut at) = (net(), Adam::new(0.01), Progress::new(Rng::new(5)));
        if path.exists() {
            at = Checkpoint::open(&path)?.restore(&mut model, &mut optimizer)?;
        }
        let mut step = TrainStep::with_rng(&mut model, &mut optimizer, at.rng, noisy);
        for turn in turns {
            let batch = examples(4, turn);
            let wanted = by_hand(&mut expected, &mut ordinary, |model| noisy(model, &batch, &mut rng).0)?;
            assert_eq!(bits(&step.call(&batch)?), wanted);
        }
        assert_eq!(step.rng(), &rng);
        Checkpoint::save(&path, step.model(), step.optimizer(), &Progress::new(step.rng().clone()))?;
    }

    let mut step = TrainStep::with_rng(&mut expected, &mut ordinary, rng, |model, batch: &Examples, rng| {
        (loss(model, batch) * if rng.uniform() < 1e-9 { 0. } else { 1. }, batch.1.clone())
    });
    assert_contains(&error_message(step.call(examples(4, 0))), &["plain number", "`select`"]);
    Ok(())
}

#[test]
fn a_trainer_gives_the_same_history_and_weights_either_way() -> Result<()> {
    let (training, held_out) =
        (Batches::new(examples(14, 0), 4)?.shuffled(0), Batches::new(examples(7, 1), 5)?);
    for accumulated in [1, 3] {
        let [compiled, ordinary] = [true, false].map(|is_compiled| {
            let (mut model, mut optimizer) = (net(), Adam::new(0.02));
            let trainer = Trainer::new(&mut model, &mut optimizer, &training)
                .epochs(3)
                .accumulate(accumulated)
                .validate_on(&held_out)
                .verbosity(Verbosity::Silent);
            let history = if is_compiled { trainer.fit_compiled(loss) } else { trainer.fit(loss) }.unwrap();
            (
                ["loss", "validation_loss"].map(|name| history.get(name).unwrap()),
                state("steps_trainer", &model, &optimizer),
            )
        });
        assert_eq!(compiled.0, ordinary.0);
        assert!(compiled.1 == ordinary.1);
    }
    Ok(())
}

type Features = Tensor<shape![2, Seq, 24]>;

fn features(len: usize, seed: u64) -> Features {
    Tensor::normal_sized(sizes![2, Seq::size(len), 24], &mut Rng::new(seed))
}

#[test]
fn a_decoding_step_gives_the_bits_of_its_function_for_any_number_of_states() -> Result<()> {
    for device in devices() {
        let rng = &mut Rng::new(0);
        let mut model = (
            LearnedPositions::<Const<12>, Const<24>>::new(rng),
            CausalSelfAttention::<Const<24>, Const<3>>::new(rng),
        );
        model.to_device(device)?;
        let feed = |(cache, sum): &mut (KvCache, Tensor<shape![2, 24]>), x: &Features| {
            let y = model.1.forward_cached(&model.0.forward_at(x, &cache.position()), Some(cache));
            *sum = &*sum * 0.5 + y.sum::<1>();
            y
        };
        let mut step = DecodeStep::new(feed);
        let start = || (KvCache::new(12), Tensor::zeros());
        let (mut state, mut expected) = (start(), start());
        let mut forks = Vec::new();
        for (turn, len) in [3, 1, 1, 2, 1, 2].into_iter().enumerate() {
            let x = on(device, &features(len, turn as u64));
            let y = feed(&mut expected, &x);
            eval((&y, &expected.1))?;
            assert_eq!(bits(&step.call(&mut state, &x)?), bits(&y), "{device}");
            assert_eq!((state.0.len(), bits(&state.1)), (expected.0.len(), bits(&expected.1)));
            forks.push((state.clone(), expected.clone()));
        }
        // Later steps have not written into the copies.
        for (mut state, mut expected) in forks {
            let x = on(device, &features(1, 99));
            assert_eq!(bits(&step.call(&mut state, &x)?), bits(&feed(&mut expected, &x)), "{device}");
        }
    }
    Ok(())
}

#[test]
fn a_full_cache_and_a_closure_that_reads_its_length_are_errors() -> Result<()> {
    let attention = CausalSelfAttention::<Const<24>, Const<3>>::new(&mut Rng::new(0));
    let mut step =
        DecodeStep::new(|cache: &mut KvCache, x: &Features| attention.forward_cached(x, Some(cache)));
    let mut cache = KvCache::new(5);
    (0..2).try_for_each(|turn| step.call(&mut cache, features(2, turn)).map(drop))?;
    let replayed = step.call(&mut cache, features(2, 2));
    assert!(matches!(replayed, Err(Error::CacheFull { tokens: 6, capacity: 5, .. })), "{replayed:?}");
    step.call(&mut cache, features(1, 3))?;
    assert_eq!(cache.len(), 5);
    let built = step.call(&mut cache, features(3, 4));
    assert!(matches!(built, Err(Error::CacheFull { tokens: 8, capacity: 5, .. })), "{built:?}");

    let mut step = DecodeStep::new(|cache: &mut KvCache, x: &Features| x * cache.len() as f32);
    assert_contains(&error_message(step.call(&mut cache, features(1, 0))), &["`len`", "`position`"]);
    Ok(())
}

#[test]
fn a_shape_error_or_a_panic_of_the_closure_is_a_failure_of_the_model() {
    let mut step = DecodeStep::new(|sum: &mut DynTensor, x: &DynTensor| {
        assert!(x.len() < 4, "too long");
        *sum = &*sum + x;
        sum.clone()
    });
    let mut sum = vector(&[1f32, 2.]);
    for (x, cause) in [(vector(&[1f32; 3]), "[3]"), (vector(&[1f32; 4]), "too long")] {
        let outcome = step.call(&mut sum, x);
        assert!(matches!(outcome, Err(Error::ModelFailed { .. })), "{outcome:?}");
        assert_contains(&error_message(outcome), &[cause]);
    }
    assert_values(&sum, &[1., 2.]);
}

#[test]
fn state_that_is_passed_on_unchanged_is_not_overwritten() -> Result<()> {
    type Numbers = Tensor<shape![2]>;
    let mut fibonacci = DecodeStep::new(|(last, next): &mut (Numbers, Numbers), _: &Numbers| {
        let old = last.clone();
        (*last, *next) = (next.clone(), &*last + &*next);
        old
    });
    let mut state = (Tensor::new([0., 0.]), Tensor::new([1., 2.]));
    for expected in [0., 1., 1., 2., 3., 5., 8.] {
        assert_values(&fibonacci.call(&mut state, Numbers::zeros())?, &[expected, 2. * expected]);
    }
    let mut total = DecodeStep::new(|sum: &mut Numbers, x: &Numbers| std::mem::replace(sum, &*sum + x));
    let mut sum = Tensor::new([0., 0.]);
    for expected in [0., 1., 2., 3.] {
        assert_values(&total.call(&mut sum, Numbers::ones())?, &[expected; 2]);
    }
    Ok(())
}
