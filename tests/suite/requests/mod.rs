//! What a request can ask for, alone and in a batch. The fixture is from `tests/fixtures/make_requests.py`.

mod budget;
mod prefixes;
mod sampling;
#[cfg(feature = "pretrained")]
pub mod text;

use std::sync::Arc;

use shapewise::models::session::*;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{changed, decoder_fixture, expected, load};
use crate::models::model_fixture;
use crate::sessions::{finish, greedy, random_tokens, session};

pub type Model = Arc<dyn LanguageModel>;

pub fn on_test_device(mut model: Box<dyn LanguageModel>) -> Model {
    if let Some(device) = chosen_device() {
        model.to_device(device.parse().unwrap()).unwrap();
    }
    model.into()
}

/// A fixture's model, with some fields of its config changed.
fn model_with(name: &str, changes: &serde_json::Value) -> Model {
    let original = if model_fixture(name).is_dir() { model_fixture(name) } else { decoder_fixture(name) };
    let copy = format!("requests_{name}_{:?}", std::thread::current().id());
    on_test_device(load(changed(original, &copy, "config.json", changes)).unwrap())
}

fn model(name: &str) -> Model {
    model_with(name, &serde_json::json!({}))
}

/// The session after `request`, in a cache of its own.
pub fn alone(model: &Model, prompt: &[u32], request: Request) -> Result<Session> {
    let mut session = session(model, prompt);
    session.generate(request).try_for_each(|token| token.map(drop))?;
    Ok(session)
}

/// Fails unless they have the same tokens, with nearly the same log-probabilities.
#[track_caller]
fn assert_same_reply(name: &str, got: &Session, wanted: &Session) {
    assert_eq!(got.tokens(), wanted.tokens(), "{name}");
    let logprobs = |session: &Session| {
        let all = session.reply().prompt_logprobs().iter().chain(session.reply().logprobs());
        Vec::from_iter(all.map(|entry| f64::from(entry.logprob)))
    };
    assert_near(name, &logprobs(got), &logprobs(wanted), 1e-4, 0.);
}

#[test]
fn log_probabilities_are_those_of_transformers_logits() -> Result<()> {
    for (name, file) in [("qwen3", expected("qwen3")), ("mamba", crate::models::expected("mamba").1)] {
        let model = model(name);
        let tokens: Tokens = file.get("tokens")?;
        let len = tokens.size::<1>().get();
        let (tokens, logits) = (tokens.to_vec()?, file.get::<Any, f64>("logits")?.to_vec()?);
        // Neither a bias nor a temperature shows in them.
        let sampling = Sampling::temperature(0.5).logit_bias([(7, 1e4)]);
        let request = Request::new(1, sampling).logprobs(3).prompt_logprobs(3);
        let mut batch = SessionBatch::new(model.clone());
        batch.join(session(&model, &[1, 2, 3]), greedy(3));
        batch.join(session(&model, &tokens[..len]), request.clone());
        for session in [finish(&mut batch)?.remove(1).0, alone(&model, &tokens[..len], request)?] {
            let entries = [session.reply().prompt_logprobs(), session.reply().logprobs()].concat();
            assert_eq!(
                Vec::from_iter(entries.iter().map(|entry| entry.token)),
                [&tokens[1..len], &[7]].concat()
            );
            for (entry, row) in entries.iter().zip(logits.chunks(24)) {
                let log_total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
                let mut sorted = Vec::from_iter(0..24);
                sorted.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
                let (top, mut got): (Vec<u32>, Vec<f32>) = entry.top.iter().copied().unzip();
                assert_eq!(top, sorted[..3]);
                got.push(entry.logprob);
                let wanted = top.iter().chain([&entry.token]).map(|&token| row[token as usize] - log_total);
                assert_near(
                    name,
                    &Vec::from_iter(got.into_iter().map(f64::from)),
                    &Vec::from_iter(wanted),
                    1e-4,
                    0.,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_long_prompt_is_scored_whole_though_it_is_cached_and_no_token_is_wanted() -> Result<()> {
    let (model, prompt) = (model("qwen2"), random_tokens(600, &mut Rng::new(0)));
    let mut batch = SessionBatch::new(model.clone());
    batch.join(session(&model, &prompt), greedy(1));
    let (mut read, _) = finish(&mut batch)?.remove(0);
    read.rewind(600);
    batch.join(read, greedy(0).prompt_logprobs(0));
    let (scored, ending) = finish(&mut batch)?.remove(0);
    assert_eq!((ending?, scored.tokens(), scored.reply().cached_tokens()), (Ending::Limit, &prompt[..], 0));
    let mean =
        scored.reply().prompt_logprobs().iter().map(|entry| f64::from(entry.logprob)).sum::<f64>() / 599.;
    let loss = model.loss(&on(model.device(), &Tokens::from_slice(&prompt, [1, 600])?))?;
    assert_near("the loss", &[-mean], &values(&loss), 1e-4, 0.);
    assert_same_reply("alone", &alone(&model, &prompt, greedy(0).prompt_logprobs(0))?, &scored);
    Ok(())
}

#[test]
fn a_reply_counts_its_tokens_and_says_why_it_has_ended() -> Result<()> {
    let model = model("llama");
    let counts = |reply: &Reply| {
        let counts =
            [reply.prompt_tokens(), reply.cached_tokens(), reply.generated_tokens(), reply.logprobs().len()];
        (counts, reply.ending())
    };
    let mut session = alone(&model, &[1, 2, 3], greedy(4).logprobs(0))?;
    assert_eq!(counts(session.reply()), ([3, 0, 4, 4], Some(Ending::Limit)));
    assert_eq!(counts(session.fork().reply()), ([0; 4], None));

    let ending = Sampling::greedy().logit_bias([(9, 1e4)]).min_new_tokens(2);
    let mut generation = session.generate(Request::new(9, ending).stop_at(vec![9]).logprobs(0));
    generation.next().unwrap()?;
    assert_eq!(counts(generation.reply()).1, None);
    assert_eq!(generation.count(), 1);
    // A GPU has read the last token ahead, unless its request was on the host, as these are.
    assert_eq!(counts(session.reply()), ([7, 6, 3, 2], Some(Ending::EndToken)));
    Ok(())
}

#[test]
fn a_bad_request_is_refused_by_name_and_alone() -> Result<()> {
    let (model, plain) = (model("llama"), Sampling::greedy);
    let with = |sampling| Request::new(3, sampling);
    let cases = [
        (with(plain().typical_p(0.)), "typical-p"),
        (with(plain().epsilon_cutoff(1.)), "epsilon cutoff"),
        (with(plain().eta_cutoff(f64::NAN)), "eta cutoff"),
        (with(plain().presence_penalty(1e300)), "presence penalty"),
        (with(plain().frequency_penalty(f64::NAN)), "frequency penalty"),
        (with(plain().logit_bias([(1, f32::NAN)])), "logit bias"),
        (with(plain().logit_bias([(24, 1.)])), "token 24"),
        (with(plain().bad_words(vec![vec![]])), "at least one token"),
        (greedy(3).logprobs(101), "at most 100"),
        (greedy(3).stop_strings(["a"]), "decode_with"),
        (greedy(3).stop_strings([""]), "from 1 to 1024 bytes"),
        (greedy(3).stop_strings(["a"; 65]), "64 stop strings"),
    ];
    let mut batch = SessionBatch::new(model.clone());
    for (request, cause) in cases {
        assert_contains(&error_message(alone(&model, &[1], request.clone())), &[cause]);
        batch.join(session(&model, &[1]), request);
        batch.join(session(&model, &[1]), greedy(3));
        let mut endings = finish(&mut batch)?.into_iter().map(|(_, ending)| ending);
        assert_contains(&error_message(endings.next().unwrap()), &[cause]);
        assert_eq!(endings.next().unwrap()?, Ending::Limit);
    }
    Ok(())
}

#[test]
fn on_a_gpu_requests_for_the_host_share_a_batch_with_the_others() -> Result<()> {
    let mut model = load(model_fixture("qwen2"))?;
    model.to_device(Device::dry("h200")?)?;
    let model: Model = model.into();
    let mut batch = SessionBatch::new(model.clone());
    let penalized = Request::new(4, Sampling::greedy().presence_penalty(1.));
    for request in [greedy(40), greedy(3).logprobs(2).prompt_logprobs(0), penalized] {
        batch.join(session(&model, &[1; 70]), request);
    }
    let counts = |(session, ending): (Session, Result<Ending>)| {
        let reply = session.reply();
        ending.map(|_| [session.tokens().len(), reply.logprobs().len(), reply.prompt_logprobs().len()])
    };
    let counts = finish(&mut batch)?.into_iter().map(counts).collect::<Result<Vec<_>>>()?;
    assert_eq!(counts, [[110, 0, 0], [73, 3, 69], [74, 0, 0]]);
    Ok(())
}
