//! Requests that wait for room in the cache.

use std::collections::BTreeMap;

use serde_json::json;
use shapewise::Profile;

use super::*;

#[test]
fn requests_wait_in_order_and_one_that_can_never_fit_is_refused() -> Result<()> {
    let model = model("qwen2");
    let mut batch = SessionBatch::new(model.clone()).cache_budget(128);
    let join = |batch: &mut SessionBatch, len, max_tokens| {
        batch.join(session(&model, &vec![1; len]), greedy(max_tokens))
    };
    // The last would fit beside the first, but does not pass the second.
    let tickets =
        [(60, 4), (120, 8), (100, 29), (1, 1)].map(|(len, max_tokens)| join(&mut batch, len, max_tokens));
    let mut order = Vec::new();
    while !batch.is_empty() {
        for event in batch.step()? {
            match event {
                Event::Token(ticket, _) => order.push((ticket, batch.waiting())),
                Event::Finished(ticket, _, ending) if ticket == tickets[2] => {
                    assert!(matches!(ending, Err(Error::CacheFull { tokens: 129, capacity: 128, .. })));
                }
                Event::Finished(_, _, ending) => assert_eq!(ending?, Ending::Limit),
            }
        }
    }
    assert_eq!(order, [&[(tickets[0], 2); 4][..], &[(tickets[1], 1); 8], &[(tickets[3], 0)]].concat());
    Ok(())
}

#[test]
fn requests_that_outgrow_the_budget_get_their_replies_in_a_cache_that_never_grows() -> Result<()> {
    let longer = json!({"max_position_embeddings": 4096});
    let models = [
        ("qwen2", &longer),
        ("gemma2", &longer),
        ("mamba", &json!({})),
        ("llama_dynamic", &json!({"max_position_embeddings": 80})),
    ];
    for (name, changes) in models {
        let (model, rng) = (model_with(name, changes), &mut Rng::new(0));
        let (start, empty) = (random_tokens(40, rng), Session::new(model.clone()));
        let mut batch = SessionBatch::new(model.clone()).cache_budget(320);
        batch.warm_up()?;
        let mut wanted = BTreeMap::new();
        for seed in 0..10 {
            let prompt = [&start[..rng.below(40)], &random_tokens(5, rng)].concat();
            let mut request = Request::new(60 + rng.below(50), Sampling::temperature(2.).top_k(5)).seed(seed);
            if seed % 2 == 0 {
                request = request.logprobs(1);
            }
            let mut twin = empty.fork();
            twin.push(&prompt)?;
            twin.generate(request.clone()).try_for_each(|token| token.map(drop))?;
            wanted.insert(batch.join(session(&model, &prompt), request), twin);
        }
        let mut was_sent_back = false;
        let (outcome, profile) = Profile::record(|| -> Result<()> {
            while !batch.is_empty() {
                let waiting = batch.waiting();
                for event in batch.step()? {
                    if let Event::Finished(ticket, served, ending) = event {
                        ending?;
                        assert_same_reply(name, &served, &wanted.remove(&ticket).unwrap());
                    }
                }
                was_sent_back |= batch.waiting() > waiting;
            }
            Ok(())
        });
        outcome?;
        // A larger cache would need new plans. Reading again would stretch a dynamic rope further.
        assert_eq!(
            (wanted.len(), profile.plans_compiled, was_sent_back),
            (0, 0, name != "llama_dynamic"),
            "{name}"
        );
    }
    Ok(())
}

/// Requests that continue each other's texts come, go and come back, in a cache that is too small for them. Each must get the
/// reply that it gets alone.
pub fn serve_a_crowd(model: &Model) -> Result<()> {
    let (rng, empty) = (&mut Rng::new(0), Session::new(model.clone()));
    let mut batch = SessionBatch::new(model.clone()).cache_budget(640).prefix_cache(1024);
    let mut texts = vec![random_tokens(150, rng), random_tokens(150, rng)];
    let (mut wanted, mut returned, mut cached) = (BTreeMap::new(), None, 0);
    for step in 0.. {
        if step < 200 && rng.below(4) == 0 {
            let text = &texts[rng.below(texts.len())];
            let prompt =
                [&text[..text.len() - rng.below(text.len().min(60))], &random_tokens(3, rng)].concat();
            let request =
                Request::new(1 + rng.below(50), Sampling::temperature(2.).top_k(3)).seed(step).logprobs(0);
            let (mut own, mut twin) = (returned.take().unwrap_or_else(|| empty.fork()), empty.fork());
            own.set_tokens(&prompt).and_then(|()| twin.push(&prompt))?;
            twin.generate(request.clone()).try_for_each(|token| token.map(drop))?;
            wanted.insert(batch.join(own, request), twin);
        }
        if rng.below(20) == 0
            && let Some(&ticket) = wanted.keys().nth(rng.below(5))
        {
            wanted.remove(&ticket);
            returned = batch.leave(ticket);
        }
        for event in batch.step()? {
            if let Event::Finished(ticket, served, ending) = event {
                ending?;
                assert_same_reply("in a crowd", &served, &wanted.remove(&ticket).unwrap());
                cached += served.reply().cached_tokens();
                texts.push(served.tokens().to_vec());
                returned = Some(served).filter(|_| rng.below(3) == 0);
            }
        }
        if step >= 200 && batch.is_empty() {
            break;
        }
    }
    assert!(wanted.is_empty() && cached > 500, "{cached}");
    Ok(())
}

#[test]
fn no_reply_depends_on_the_crowd() -> Result<()> {
    serve_a_crowd(&model_with("gemma2", &json!({"max_position_embeddings": 4096})))
}

#[test]
fn requests_wait_for_room_for_their_states() -> Result<()> {
    // In f16, a token's 2 x 2 x 8 keys and values take 64 bytes, so the pages have room for 10 requests.
    let model = on_test_device(load(fixture_file("../families").join("qwen3_5"))?);
    let mut batch = SessionBatch::new(model.clone()).cache_in(Precision::F16)?.cache_budget(320);
    for _ in 0..10 {
        batch.join(session(&model, &[1]), greedy(3));
    }
    batch.step()?;
    // Each of two delta layers keeps 4 x 8 x 8 floats, and 3 steps of 64 for its convolution.
    assert_eq!(10 - batch.waiting(), 320 * 64 / (2 * (256 + 3 * 64) * 4));
    Ok(())
}
