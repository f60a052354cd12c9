//! A model whose adapters are switched off is its own reference model.

use std::sync::Arc;

use shapewise::models::session::Session;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::small_models::{fixture, perturb};

type Model = Box<dyn LanguageModel>;

/// The base model, and the same with adapters that change it, in training mode.
fn base_and_tuned(name: &str) -> Result<(Model, Model)> {
    let load = || load_language_model(&ModelFiles::open(fixture(name))?, Precision::F32);
    let mut tuned = load()?;
    Lora::new(2).dropout(0.1).attach(&mut tuned, &mut Rng::new(0))?;
    perturb(&tuned, &[]);
    tuned.set_training(true);
    Ok((load()?, tuned))
}

fn tokens(ids: [u32; 4]) -> Tokens {
    Tokens::from_slice(&ids, [1, 4]).unwrap()
}

#[test]
fn without_its_adapters_a_model_gives_the_bits_of_its_base() -> Result<()> {
    let text = tokens([1, 5, 2, 7]);
    for name in ["models/llama", "models/gpt2", "models/mamba", "decoders/qwen3_moe"] {
        let (base, tuned) = base_and_tuned(name)?;
        let expected = bits(&base.forward(&text));
        assert_eq!(bits(&Lora::disabled(|| tuned.forward(&text))), expected, "{name}");
        // They are back afterwards, also after a panic, and other threads never lose them.
        panic_message(|| Lora::disabled(|| panic!("on purpose")));
        assert_ne!(bits(&tuned.forward(&text)), expected, "{name}");
        let beside = Lora::disabled(|| {
            std::thread::scope(|scope| scope.spawn(|| tuned.forward(&text)).join().unwrap())
        });
        assert_ne!(bits(&beside), expected, "{name}");
    }
    Ok(())
}

#[test]
fn dpo_on_one_model_trains_as_it_does_beside_a_copy() -> Result<()> {
    type Pair = (Tokens, Tokens);
    let margin = |model: &Model, (chosen, rejected): &Pair| {
        model.loss(rejected).unwrap() - model.loss(chosen).unwrap()
    };
    let dpo = |policy: Tensor<()>, reference: Tensor<()>| -((policy - reference) * 0.5).log_sigmoid();
    let pair = (tokens([1, 5, 2, 7]), tokens([1, 5, 3, 3]));

    let ((base, mut expected), mut optimizer) = (base_and_tuned("models/llama")?, Sgd::new(0.5));
    let before = weights(&expected);
    for _ in 0..4 {
        let (_, grads) = value_and_grad(&expected, |model| dpo(margin(model, &pair), margin(&base, &pair)));
        optimizer.step(&mut expected, grads)?;
    }
    assert_ne!(weights(&expected), before);

    let ((_, mut tuned), mut optimizer) = (base_and_tuned("models/llama")?, Sgd::new(0.5));
    let mut step = TrainStep::new(&mut tuned, &mut optimizer, |model, pair: &Pair| {
        dpo(margin(model, pair), Lora::disabled(|| margin(model, pair)))
    });
    for _ in 0..4 {
        step.call((&pair.0, &pair.1))?;
    }
    drop(step);
    assert_eq!(weights(&tuned), weights(&expected));
    Ok(())
}

#[test]
fn no_recording_is_replayed_on_the_wrong_side_of_the_switch() -> Result<()> {
    let (base, mut tuned) = base_and_tuned("models/llama")?;
    tuned.set_training(false);
    let text = tokens([1, 5, 2, 7]);
    let mut with = trace(&text, |text| tuned.forward(text))?;
    let mut without = Lora::disabled(|| trace(&text, |text| tuned.forward(text)))?;
    assert_contains(&error_message(Lora::disabled(|| with.call(&text))), &["Lora::disabled"]);
    assert_contains(&error_message(without.call(&text)), &["Lora::disabled"]);
    assert_eq!(bits(&Lora::disabled(|| without.call(&text))?), bits(&base.forward(&text)));

    // A session's steps are recorded again.
    let scores = |session: &mut Session| {
        session.rewind(0);
        session.push(&[1, 5, 2]).and_then(|()| session.scores()).unwrap()
    };
    let (expected, mut session) =
        (scores(&mut Session::new(Arc::from(base))), Session::new(Arc::from(tuned)));
    for _ in 0..3 {
        assert_ne!(scores(&mut session), expected);
    }
    assert_eq!(Lora::disabled(|| scores(&mut session)), expected);
    Ok(())
}
