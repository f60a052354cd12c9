//! Sessions and their batches, against transformers' tokens and against the model's own `forward`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use shapewise::Profile;
use shapewise::models::session::*;
use shapewise::models::*;
use shapewise::prelude::*;

use crate::common::*;
use crate::decoders::{FAMILIES, decoder_fixture, expected, load};
use crate::models::model_fixture;

type Model = Arc<dyn LanguageModel>;

fn model(name: &str) -> Model {
    Arc::from(load(model_fixture(name)).unwrap())
}

pub fn random_tokens(len: usize, rng: &mut Rng) -> Vec<u32> {
    (0..len).map(|_| rng.below(24) as u32).collect()
}

pub fn session(model: &Model, tokens: &[u32]) -> Session {
    let mut session = Session::new(model.clone());
    session.push(tokens).map(|()| session).unwrap()
}

pub fn greedy(max_tokens: usize) -> Request {
    Request::new(max_tokens, Sampling::greedy())
}

#[track_caller]
pub fn assert_scores(session: &mut Session, model: &Model, tolerance: f64) {
    let len = session.tokens().len();
    let tokens = on(model.device(), &Tokens::from_slice(session.tokens(), [1, len]).unwrap());
    let scores: Vec<f64> = session.scores().unwrap().into_iter().map(f64::from).collect();
    let name = format!("after {len} tokens on {}", model.device());
    assert_near(&name, &scores, &values(&model.forward(&tokens).at::<1>(len - 1)), tolerance, 0.);
}

/// Steps until the batch is empty, and gives the sessions in the order in which they joined.
pub fn finish(batch: &mut SessionBatch) -> Result<Vec<(Session, Result<Ending>)>> {
    let mut finished = BTreeMap::new();
    while !batch.is_empty() {
        for event in batch.step()? {
            if let Event::Finished(ticket, session, ending) = event {
                finished.insert(ticket, (session, ending));
            }
        }
    }
    Ok(finished.into_values().collect())
}

#[test]
fn each_family_generates_as_transformers_does_in_a_session() -> Result<()> {
    for name in FAMILIES {
        let (model, file) = (Arc::from(load(decoder_fixture(name))?), expected(name));
        let mut session = session(&model, &file.get::<Any, u32>("tokens")?.to_vec()?[..9]);
        let mut tokens = session.generate(greedy(10)).collect::<Result<Vec<_>>>()?;
        // It goes on where it was, on another thread.
        tokens.extend(
            std::thread::spawn(move || session.generate(greedy(14)).collect::<Result<Vec<_>>>())
                .join()
                .unwrap()?,
        );
        assert_eq!(tokens, file.get::<Any, u32>("greedy")?.to_vec()?, "{name}");
    }
    Ok(())
}

#[test]
fn sessions_that_are_continued_rewound_and_forked_score_as_the_whole_sequence() -> Result<()> {
    let rng = &mut Rng::new(0);
    for name in ["llama", "gpt2", "mamba"] {
        let model = model(name);
        let mut first = session(&model, &random_tokens(40, rng));
        first.prefill()?;
        // They share a page that is half full, and each writes on in it.
        let mut second = first.fork();
        for (one, more) in [(&mut first, 30), (&mut second, 3)] {
            one.push(&random_tokens(more, rng))?;
            assert_scores(one, &model, 3e-5);
        }
        assert_scores(&mut first, &model, 3e-5);
        first.rewind(32);
        assert_scores(&mut first, &model, 3e-5);
        first.set_tokens(&[&second.tokens()[..20], &random_tokens(13, rng)].concat())?;
        assert_scores(&mut first, &model, 3e-5);
        assert_scores(&mut second, &model, 3e-5);
    }
    Ok(())
}

#[test]
fn a_rewind_undoes_what_a_long_sequence_did_to_the_rope() -> Result<()> {
    for name in ["llama_dynamic", "phi3"] {
        let model = Arc::from(load(decoder_fixture(name))?);
        let mut session = session(&model, &random_tokens(50, &mut Rng::new(0)));
        for len in [50, 30, 10] {
            session.rewind(len);
            assert_scores(&mut session, &model, 3e-5);
        }
    }
    Ok(())
}

#[test]
fn a_cache_of_any_type_serves_on_every_instruction_set() -> Result<()> {
    let tokens = random_tokens(61, &mut Rng::new(0));
    for device in cpus() {
        let mut model = load(decoder_fixture("gemma2"))?;
        model.to_device(device)?;
        let model = Arc::from(model);
        for (precision, tolerance) in
            [(Precision::F32, 3e-5), (Precision::F16, 5e-3), (Precision::BF16, 4e-2)]
        {
            assert_scores(&mut session(&model, &tokens).cache_in(precision)?, &model, tolerance);
        }
    }
    Ok(())
}

#[test]
fn a_long_prompt_goes_through_in_parts() {
    for name in ["qwen2", "mamba"] {
        let model = model(name);
        assert_scores(&mut session(&model, &random_tokens(600, &mut Rng::new(0))), &model, 5e-5);
    }
}

#[test]
fn bad_input_is_an_error_that_leaves_a_session_usable() -> Result<()> {
    for name in ["llama", "gpt2"] {
        let model = model(name);
        let context = model.context();
        let mut session = Session::new(model.clone());
        assert!(matches!(session.scores(), Err(Error::TextTooShort { .. })));
        session.push(&[1, 2, 3])?;
        assert!(matches!(session.push(&[4, 24]), Err(Error::UnknownToken { token: 24, vocabulary: 24, .. })));
        assert!(matches!(session.set_tokens(&vec![5; context + 1]), Err(Error::TextTooLong { .. })));
        let senseless = Request::new(1, Sampling::temperature(-1.));
        assert_contains(&error_message(session.generate(senseless).next().unwrap()), &["temperature"]);
        assert_eq!(session.tokens(), [1, 2, 3]);

        session.push(&vec![7; context - 5])?;
        let outcomes: Vec<_> = session.generate(greedy(9)).collect();
        assert!(
            matches!(outcomes[..], [Ok(_), Ok(_), Ok(_), Err(Error::TextTooLong { .. })]),
            "{outcomes:?}"
        );
        session.rewind(10);
        assert_scores(&mut session, &model, 3e-5);
        assert_contains(&error_message(session.cache_in(Precision::Q8)), &["cannot be q8"]);
    }
    Ok(())
}

#[test]
fn each_request_of_a_batch_gets_what_it_would_get_alone() -> Result<()> {
    let rng = &mut Rng::new(0);
    for (name, requests) in [("llama", 60), ("gpt2", 6), ("mamba", 3)] {
        let model = model(name);
        let empty = Session::new(model.clone());
        let mut batch = SessionBatch::new(model);
        let mut alone = BTreeMap::new();
        let mut together = BTreeMap::<Ticket, Vec<u32>>::new();
        while alone.len() < requests || !batch.is_empty() {
            // Most come at once, so that more are decoding than are scored at a time.
            for _ in 0..if alone.is_empty() { requests * 5 / 6 } else { usize::from(alone.len() < requests) }
            {
                let mut session = empty.fork();
                session.push(&random_tokens(1 + rng.below(50), rng))?;
                let sampling =
                    if rng.below(2) == 0 { Sampling::greedy() } else { Sampling::temperature(0.9).top_k(6) };
                let request =
                    Request::new(rng.below(25), sampling).seed(rng.below(99) as u64).stop_at(vec![3]);
                let mut twin = session.fork();
                let tokens = twin.generate(request.clone()).collect::<Result<Vec<_>>>()?;
                alone.insert(batch.join(session, request), (tokens, twin));
            }
            for event in batch.step()? {
                match event {
                    Event::Token(ticket, token) => together.entry(ticket).or_default().push(token),
                    Event::Finished(ticket, session, ending) => {
                        let (tokens, twin) = &alone[&ticket];
                        assert_eq!(&together.remove(&ticket).unwrap_or_default(), tokens, "{name}");
                        assert_eq!(session.tokens(), twin.tokens());
                        assert!(ending? == Ending::Limit || session.tokens().ends_with(&[3]));
                    }
                }
            }
        }
        assert!(together.is_empty());
    }
    Ok(())
}

#[test]
fn one_requests_trouble_is_its_own() -> Result<()> {
    let (model, other) = (model("llama"), model("llama"));
    let mut batch = SessionBatch::new(model.clone());
    let good = batch.join(session(&model, &[1, 2]), greedy(5));
    let cancelled = batch.join(session(&model, &[4, 5]), greedy(5));
    let troubled = [
        (session(&model, &[]), greedy(5), "0 tokens"),
        (session(&other, &[1]), greedy(5), "another model"),
        (session(&model, &[1]), Request::new(5, Sampling::greedy().top_k(0)), "top-k"),
        (session(&model, &[1; 128]), greedy(5), "context of 128"),
    ];
    let mut causes =
        BTreeMap::from(troubled.map(|(session, request, cause)| (batch.join(session, request), cause)));
    let mut events = batch.step()?;
    let mut left = batch.leave(cancelled).unwrap();
    assert!(batch.leave(cancelled).is_none());
    while !batch.is_empty() {
        events.extend(batch.step()?);
    }
    for event in events {
        match event {
            Event::Finished(ticket, session, ending) if ticket == good => {
                assert_eq!((session.tokens().len(), ending?), (7, Ending::Limit));
            }
            Event::Finished(ticket, _, ending) => {
                assert_contains(&error_message(ending), &[causes.remove(&ticket).unwrap()])
            }
            Event::Token(..) => {}
        }
    }
    assert!(causes.is_empty());
    assert_eq!(left.tokens().len(), 3);
    assert_scores(&mut left, &model, 3e-5);
    Ok(())
}

#[test]
fn after_a_warm_up_no_request_compiles_a_plan() -> Result<()> {
    let rng = &mut Rng::new(0);
    for (name, device) in [("qwen2", "cpu"), ("mamba", "cpu"), ("qwen2", "dry:h200")] {
        let mut model = load(model_fixture(name))?;
        model.to_device(device.parse()?)?;
        let model: Model = model.into();
        let mut batch = SessionBatch::new(model.clone()).cache_in(Precision::F16)?;
        batch.warm_up()?;
        let mut shared = session(&model, &random_tokens(50, rng)).cache_in(Precision::F16)?;
        shared.prefill()?;
        let (outcome, profile) = Profile::record(|| {
            for at in 0..40 {
                let mut session = shared.fork();
                session.rewind(at % 2 * 50);
                session.push(&random_tokens(1 + rng.below(300), rng))?;
                let sampling =
                    [Sampling::greedy(), Sampling::temperature(1.), Sampling::temperature(1.).top_k(3)];
                batch.join(session, Request::new(rng.below(40), sampling[at % 3].clone()));
                (0..rng.below(3)).try_for_each(|_| batch.step().map(drop))?;
            }
            finish(&mut batch)
        });
        outcome?;
        assert_eq!(profile.plans_compiled, 0, "{name} on {device}");
    }
    Ok(())
}

#[test]
fn sampling_differs_each_time_unless_it_has_a_seed() -> Result<()> {
    let model = model("llama");
    let t5 = t5::T5::load(&ModelFiles::open(fixture_file("../encoders/t5"))?, Precision::F32)?;
    // All tokens are about as likely, so two runs of 40 never agree by chance.
    let hot = Sampling::temperature(1e6);
    let first = session(&model, &[1, 2]);
    for seed in [None, Some(7)] {
        let mut request = Request::new(40, hot.clone());
        if let Some(seed) = seed {
            request = request.seed(seed);
        }
        let [mut forks, mut generations, mut batched, mut translations] = [const { BTreeSet::new() }; 4];
        let mut batch = SessionBatch::new(model.clone());
        for _ in 0..3 {
            forks.insert(first.fork().generate(request.clone()).collect::<Result<Vec<_>>>()?);
            let mut generation = Generation::new(&*model, &[1, 2], 40, hot.clone())?;
            if let Some(seed) = seed {
                generation = generation.seed(seed);
            }
            generations.insert(generation.collect::<Result<Vec<_>>>()?);
            batch.join(first.fork(), request.clone());
            // It may end at any token, so several make up one sample.
            let several =
                (0..12).map(|_| t5.generate(&[3, 4], request.clone())).collect::<Result<Vec<_>>>()?;
            translations.insert(several.concat());
        }
        while !batch.is_empty() {
            for event in batch.step()? {
                if let Event::Finished(_, session, _) = event {
                    batched.insert(session.tokens().to_vec());
                }
            }
        }
        let expected = if seed.is_some() { 1 } else { 3 };
        assert_eq!([forks, generations, batched, translations].map(|texts| texts.len()), [expected; 4]);
    }
    Ok(())
}

#[test]
fn a_long_prompt_can_be_interrupted_and_goes_on_where_it_was() -> Result<()> {
    let model = model("qwen2");
    let mut session = session(&model, &random_tokens(601, &mut Rng::new(0)));
    assert_eq!(session.prefill_step()?, 600 - 256);
    // What was read of the start serves another text too.
    session.set_tokens(&[&session.tokens()[..200], &[1; 300][..]].concat())?;
    assert_eq!(session.prefill_step()?, 499 - 200 - 256);
    assert_eq!([session.prefill_step()?, session.prefill_step()?], [0, 0]);
    assert_scores(&mut session, &model, 5e-5);
    Ok(())
}

/// The fixture's Mistral, whose window is 7, with a longer context.
pub fn long_mistral() -> Result<Model> {
    let changes = serde_json::json!({"max_position_embeddings": 100_000});
    let name = format!("long_mistral_{:?}", std::thread::current().id());
    load(crate::decoders::changed(decoder_fixture("mistral_window"), &name, "config.json", &changes))
        .map(Arc::from)
}

#[test]
fn a_rewind_past_the_pages_that_a_window_has_freed_reads_again() -> Result<()> {
    let model = long_mistral()?;
    let mut session = session(&model, &random_tokens(900, &mut Rng::new(0)));
    for (len, left_after_a_step) in [(900, 899 - 256), (700, 0), (500, 499 - 256)] {
        session.rewind(len);
        assert_eq!(session.prefill_step()?, left_after_a_step);
        assert_scores(&mut session, &model, 2e-4);
    }
    Ok(())
}

#[test]
fn sessions_with_caches_of_their_own_and_of_any_type_join_one_batch() -> Result<()> {
    let (model, rng) = (Arc::from(load(decoder_fixture("gemma2"))?), &mut Rng::new(0));
    let mut batch = SessionBatch::new(Arc::clone(&model));
    let types = [(Precision::F32, 3e-5), (Precision::F16, 5e-3), (Precision::F32, 3e-5)];
    for (precision, _) in types {
        let mut first = session(&model, &random_tokens(40, rng)).cache_in(precision)?;
        first.scores()?;
        let second = first.fork();
        // It writes into a page that the other will share.
        first.set_tokens(&[&second.tokens()[..35], &[7; 3][..]].concat())?;
        first.prefill()?;
        for session in [second.fork(), first, second] {
            batch.join(session, Request::new(5, Sampling::temperature(2.)).seed(rng.next_u64()));
        }
    }
    for (at, (mut session, ending)) in finish(&mut batch)?.into_iter().enumerate() {
        assert_eq!(ending?, Ending::Limit);
        assert_scores(&mut session, &model, types[at / 3].1);
    }
    Ok(())
}

#[test]
fn forks_on_many_threads_give_what_they_give_in_turn() -> Result<()> {
    use rayon::prelude::*;

    let model = model("qwen2");
    let mut first = session(&model, &random_tokens(70, &mut Rng::new(0)));
    first.prefill()?;
    let text = |seed| {
        first
            .fork()
            .generate(Request::new(80, Sampling::temperature(1.)).seed(seed))
            .collect::<Result<Vec<_>>>()
    };
    let at_once = with_threads(4, || (0..12).into_par_iter().map(text).collect::<Result<Vec<_>>>())?;
    assert_eq!(at_once, (0..12).map(text).collect::<Result<Vec<_>>>()?);
    Ok(())
}

#[test]
fn a_request_that_waits_gets_its_turn_in_order() -> Result<()> {
    let model = model("qwen2");
    let mut batch = SessionBatch::new(model.clone());
    let mut tickets: Vec<Ticket> = (0..600).map(|_| batch.join(session(&model, &[1]), greedy(2))).collect();
    assert_eq!(batch.step()?.len(), 256);

    // One is waiting, one is running, and one was refused.
    let refused = batch.join(session(&model, &[]), greedy(2));
    for (ticket, len) in [(tickets.remove(400), 1), (tickets.remove(100), 2), (refused, 0)] {
        assert_eq!(batch.leave(ticket).unwrap().tokens().len(), len);
        assert!(batch.leave(ticket).is_none());
    }
    assert_eq!(batch.len(), 598);
    let mut finished = Vec::new();
    while !batch.is_empty() {
        for event in batch.step()? {
            if let Event::Finished(ticket, _, ending) = event {
                finished.push(ending.map(|_| ticket)?);
            }
        }
    }
    assert_eq!(finished, tickets);
    Ok(())
}
