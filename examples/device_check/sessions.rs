//! The paged cache, and sessions that share a step.

use std::collections::BTreeMap;
use std::sync::Arc;

use shapewise::models::session::{Event, Request, Session, SessionBatch};
use shapewise::models::{LanguageModel, Llama, Sampling};
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::check::{Check, Output, normal};

pub fn all() -> Vec<Check> {
    vec![
        Check::new("paged_attention", |device| paged_attention(device, 3e-5)),
        Check::new("mixed_paged_attention", |device| paged_attention(device.with_mixed_precision(), 2e-2)),
        Check::new("half_caches", half_caches),
        Check::new("ends_of_requests", |device| Ok(vec![Output::text(&ends_of_requests(device)?)])),
        Check::new("ends_in_a_batch", |device| Ok(vec![Output::text(&ends_in_a_batch(device)?)])),
        Check::new("sessions", |device| Ok(vec![Output::text(&format!("{:?}", sixteen_sessions(device)?))])),
    ]
}

/// A prompt, and then a few positions at a time, for `[heads, key heads, their width, that of the values]`.
fn paged_attention(device: Device, allowed: f64) -> Result<Vec<Output>> {
    const CAPACITY: usize = 300;
    let mut outputs = Vec::new();
    for (case, [heads, kv_heads, width, value_width]) in
        [[4, 2, 32, 32], [10, 1, 12, 9], [2, 2, 8, 72]].into_iter().enumerate()
    {
        let mut cache = KvCache::new(CAPACITY);
        for (seed, len) in (0..).step_by(4).zip([270, 1, 3]) {
            let q = normal::<f32>(&[2, heads, len, width], seed, device)?;
            let k = normal::<f32>(&[2, kv_heads, len, width], seed + 1, device)?;
            let v = normal::<f32>(&[2, kv_heads, len, value_width], seed + 2, device)?;
            let options = match case {
                0 => AttentionOptions::new().into_dyn(),
                1 => AttentionOptions::new()
                    .window(50)
                    .soft_cap(2.0)
                    .sinks(&normal::<f32>(&[heads], seed + 3, device)?.fit::<shape![Dyn]>())
                    .into_dyn(),
                _ => AttentionOptions::new()
                    .bias(&normal::<f32>(&[heads, len, CAPACITY], seed + 3, device)?)
                    .into_dyn(),
            };
            let last_rows = cache
                .attend_with(&q, &k, &v, &options)
                .narrow_sized::<2, _>(len / 2, Dyn::size(len - len / 2));
            outputs.push(Output::of(&last_rows)?.within(allowed));
        }
    }
    Ok(outputs)
}

/// Its second layer has a window, and so pages of its own.
fn small_model(device: Device) -> Result<Arc<dyn LanguageModel>> {
    let config = Config::from_json(
        r#"{"model_type": "qwen2", "vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 100,
            "use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1}"#,
    )?;
    let mut model = Llama::new(&config, &mut Rng::new(0))?;
    model.to_device(device)?;
    Ok(Arc::new(model))
}

fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|at| at * 37 % 300).collect()
}

fn half_caches(device: Device) -> Result<Vec<Output>> {
    let model = small_model(device)?;
    let mut outputs = Vec::new();
    for (precision, allowed) in [(Precision::F16, 2e-3), (Precision::BF16, 2e-2)] {
        let mut session = Session::new(model.clone()).cache_in(precision)?;
        for more in [40, 1] {
            session.push(&prompt(more))?;
            outputs.push(Output::of(&DynTensor::from_vec(session.scores()?, [300])?)?.within(allowed));
        }
    }
    Ok(outputs)
}

/// A GPU reads each token before the host has seen it. Nothing may show that when a request is dropped, meets its end token,
/// has no token to choose, or fills the context.
fn ends_of_requests(device: Device) -> Result<String> {
    let greedy = |max_tokens| Request::new(max_tokens, Sampling::greedy());
    let mut session = Session::new(small_model(device)?);
    session.push(&prompt(3))?;
    let first: Vec<u32> = session.generate(greedy(9)).take(3).collect::<Result<_>>()?;
    session.rewind(4);
    let mut items: Vec<Result<u32>> = session.generate(greedy(9).stop_at(vec![first[2]])).collect();
    let all_banned = Sampling::greedy().suppress_tokens((0..300).collect());
    items.extend(session.generate(Request::new(9, all_banned)));
    session.push(&prompt(96 - session.tokens().len() as u32))?;
    items.extend(session.generate(greedy(9)));
    let items: Vec<_> = items.into_iter().map(|item| item.map_err(|error| error.to_string())).collect();
    Ok(format!("{items:?} {:?}", session.tokens()))
}

/// Likewise for five requests that are read ahead together, by one method and by several. One in the middle fails, one meets its
/// end token, and one is cancelled.
fn ends_in_a_batch(device: Device) -> Result<String> {
    let model = small_model(device)?;
    let start = |first: u32| {
        let mut session = Session::new(model.clone());
        session.push(&[first]).map(|()| session)
    };
    let alone: Vec<u32> = start(1)?.generate(Request::new(4, Sampling::greedy())).collect::<Result<_>>()?;
    let mut text = String::new();
    for other in [Sampling::greedy(), Sampling::temperature(1.5).top_k(7)] {
        let one_token_each = Sampling::greedy().suppress_tokens((2..300).collect()).no_repeat_ngram_size(1);
        let requests = [
            Request::new(12, other.clone()).seed(0),
            Request::new(12, Sampling::greedy()).stop_at(vec![alone[3]]),
            Request::new(12, if other == Sampling::greedy() { Sampling::greedy() } else { one_token_each }),
            Request::new(12, other).seed(3),
            Request::new(9, Sampling::greedy()),
        ];
        let (mut batch, mut tickets) = (SessionBatch::new(model.clone()), Vec::new());
        for (first, request) in (0..).zip(requests) {
            tickets.push(batch.join(start(first)?, request));
        }
        for step in 0..12 {
            if step == 6 {
                text += &format!("{:?}", batch.leave(tickets[3]).map(|session| session.tokens().to_vec()));
            }
            for event in batch.step()? {
                if let Event::Finished(_, mut session, ending) = event {
                    let next: Vec<u32> =
                        session.generate(Request::new(1, Sampling::greedy())).collect::<Result<_>>()?;
                    text += &format!(
                        "{:?} {:?} {next:?}",
                        session.tokens(),
                        ending.map_err(|error| error.to_string())
                    );
                }
            }
        }
    }
    Ok(text)
}

/// The tokens of 16 forks of one prompt, which sample in every way, are rewound and forked again, and go on.
fn sixteen_sessions(device: Device) -> Result<Vec<Vec<u32>>> {
    let model = small_model(device)?;
    let samplings = [
        Sampling::greedy(),
        Sampling::greedy().repetition_penalty(1.5).suppress_tokens((0..150).collect()),
        Sampling::temperature(0.8),
        Sampling::temperature(1.5).top_k(7),
        Sampling::temperature(1.0).top_p(0.3).no_repeat_ngram_size(1),
        Sampling::temperature(1.0).min_p(0.4),
    ];
    let mut first = Session::new(model.clone());
    first.push(&prompt(40))?;
    first.prefill()?;
    let mut sessions: Vec<Session> = (0..16).map(|_| first.fork()).collect();
    let mut batch = SessionBatch::new(model);
    let mut texts = Vec::new();
    for _round in 0..2 {
        for (at, mut session) in sessions.drain(..).enumerate() {
            session.rewind(session.tokens().len() - at);
            session.push(&[at as u32])?;
            batch.join(session, Request::new(4, samplings[at % samplings.len()].clone()).seed(at as u64));
        }
        let mut finished = BTreeMap::new();
        while !batch.is_empty() {
            for event in batch.step()? {
                if let Event::Finished(ticket, session, ending) = event {
                    ending?;
                    finished.insert(ticket, session);
                }
            }
        }
        texts.extend(finished.values().map(|session| session.tokens().to_vec()));
        sessions.extend(finished.values().step_by(2).flat_map(|session| [session.fork(), session.fork()]));
    }
    Ok(texts)
}
