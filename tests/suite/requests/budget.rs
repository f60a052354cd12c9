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
