//! Prefixes that a batch finds and reuses by itself.

use serde_json::json;

use super::*;

fn request() -> Request {
    greedy(6).logprobs(0)
}

/// Serves one prompt, checks its reply against a session of its own, and gives the number of cached tokens.
#[track_caller]
fn cached(batch: &mut SessionBatch, model: &Model, prompt: &[u32]) -> usize {
    batch.join(session(model, prompt), request());
    let (served, ending) = finish(batch).unwrap().remove(0);
    ending.unwrap();
    assert_same_reply("from the cache", &served, &alone(model, prompt, request()).unwrap());
    served.reply().cached_tokens()
}

fn long(name: &str) -> Model {
    model_with(name, &json!({"max_position_embeddings": 4096}))
}

#[test]
fn the_whole_pages_of_a_known_start_are_not_read_again() {
    // All layers attend to everything, all have a window, and some have.
    for name in ["qwen2", "mistral_window", "gemma2"] {
        let (model, text) = (long(name), random_tokens(700, &mut Rng::new(0)));
        let batch = &mut SessionBatch::new(model.clone());
        let branch = |len: usize| [&text[..len], &[(text[len] + 1) % 24; 40][..]].concat();
        let prompts = [text.clone(), text.clone(), branch(100), branch(100), text[..64].to_vec(), branch(31)];
        assert_eq!(prompts.map(|prompt| cached(batch, &model, &prompt)), [0, 672, 96, 128, 32, 0], "{name}");
        // The same page means something else after another start.
        assert_eq!(cached(batch, &model, &text[32..100]), 0);
    }
}

#[test]
fn replies_and_cancelled_requests_are_remembered_and_a_rewind_spoils_nothing() -> Result<()> {
    let (model, rng) = (model("qwen2"), &mut Rng::new(0));
    let batch = &mut SessionBatch::new(model.clone());
    let ticket = batch
        .join(session(&model, &random_tokens(20, rng)), Request::new(99, Sampling::temperature(9.)).seed(0));
    (0..50).try_for_each(|_| batch.step().map(drop))?;
    let mut left = batch.leave(ticket).unwrap();
    let conversation = left.tokens().to_vec();
    left.rewind(40);
    left.push(&random_tokens(9, rng))?;
    left.scores()?;
    assert_eq!(cached(batch, &model, &conversation), 64);
    Ok(())
}

#[test]
fn requests_that_join_together_read_a_long_start_once() -> Result<()> {
    let (model, rng) = (model("qwen2"), &mut Rng::new(0));
    let (mut batch, start) = (SessionBatch::new(model.clone()), random_tokens(2500, rng));
    let prompts = [0; 3].map(|_| [start.clone(), random_tokens(9, rng)].concat());
    prompts.iter().for_each(|prompt| _ = batch.join(session(&model, prompt), request()));
    for (at, (served, _)) in finish(&mut batch)?.iter().enumerate() {
        assert_same_reply("together", served, &alone(&model, &prompts[at], request())?);
        assert_eq!(served.reply().cached_tokens() >= 2048, at > 0);
    }
    Ok(())
}

#[test]
fn a_model_with_states_resumes_where_it_has_kept_them() {
    let (model, rng) = (model("mamba"), &mut Rng::new(0));
    let (batch, start) = (&mut SessionBatch::new(model.clone()), random_tokens(70, rng));
    let [a, b, c] = [0; 3].map(|_| [start.clone(), random_tokens(40, rng)].concat());
    // The second shows where prompts part, and the third begins there.
    assert_eq!([&a, &b, &c, &a].map(|prompt| cached(batch, &model, prompt)), [0, 0, 64, 96]);

    // There is room for the states of one place.
    let batch = &mut SessionBatch::new(model.clone()).prefix_cache(512);
    let other = random_tokens(40, rng);
    assert_eq!([&a, &a, &other, &a].map(|prompt| cached(batch, &model, prompt)), [0, 96, 0, 0]);
}

#[test]
fn keys_are_shared_only_under_the_same_rope() {
    let text = random_tokens(120, &mut Rng::new(0));
    let config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(decoder_fixture("phi3/config.json")).unwrap()).unwrap();
    let mut rope = config["rope_parameters"].clone();
    rope["original_max_position_embeddings"] = 80.into();
    let long_rope = json!({"max_position_embeddings": 320, "original_max_position_embeddings": 80, "rope_parameters": rope});
    let cases = [
        (model_with("phi3", &long_rope), [0, 0, 64, 32]),
        (model_with("llama_dynamic", &json!({"max_position_embeddings": 80})), [0, 0, 0, 32]),
    ];
    for (model, wanted) in cases {
        let batch = &mut SessionBatch::new(model.clone());
        assert_eq!([40, 120, 90, 70].map(|len| cached(batch, &model, &text[..len])), wanted);
    }
}

#[test]
fn other_weights_or_adapters_find_nothing_of_the_old() -> Result<()> {
    let rng = &mut Rng::new(0);
    let mut model = load(model_fixture("llama"))?;
    Lora::new(2).attach(&mut *model, rng)?;
    let (model, prompt) = (on_test_device(model), random_tokens(70, rng));
    let change = |name: &str| {
        let (_, mut param) = model.parameters().into_iter().find(|(path, _)| path.contains(name)).unwrap();
        param.set(&(param.tensor() + 0.3))
    };
    let batch = &mut SessionBatch::new(model.clone());
    let twice = |batch: &mut SessionBatch| [0; 2].map(|_| cached(batch, &model, &prompt));
    assert_eq!(twice(batch), [0, 64]);
    for name in ["k_proj.weight", "v_proj.lora_B"] {
        change(name)?;
        assert_eq!(twice(batch), [0, 64], "{name}");
    }
    assert_eq!(Lora::disabled(|| twice(batch)), [0, 64]);

    // Nor do the pages of a request that was under way count.
    batch.join(session(&model, &prompt), greedy(40));
    batch.step()?;
    change("k_proj.weight")?;
    finish(batch)?;
    assert_eq!(twice(batch), [0, 64]);
    Ok(())
}

#[test]
fn the_least_recently_used_prefix_goes_first_and_from_its_end() -> Result<()> {
    let (model, rng) = (model("qwen2"), &mut Rng::new(0));
    let [a, b, c] = [0; 3].map(|_| random_tokens(70, rng));
    let served = |mut batch| [&a, &b, &a, &c, &a, &b].map(|prompt| cached(&mut batch, &model, prompt));
    let new = || SessionBatch::new(model.clone());
    assert_eq!(served(new()), [0, 0, 64, 0, 64, 64]);
    assert_eq!(served(new().prefix_cache(5 * 32)), [0, 0, 64, 0, 64, 32]);
    assert_eq!(served(new().prefix_cache(0)), [0; 6]);
    // A running request takes three pages of these.
    assert_eq!(served(new().cache_budget(6 * 32)), [0, 0, 64, 0, 64, 32]);
    let mut reserved = new();
    reserved.reserve(6 * 32)?;
    assert_eq!(served(reserved), [0, 0, 64, 0, 64, 32]);
    Ok(())
}
