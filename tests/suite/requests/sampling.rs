//! Biases, penalties, bans and cutoffs.

use serde::Deserialize;
use serde_json::Value;

use super::*;

#[derive(Deserialize)]
struct Fixture {
    prompt: Vec<u32>,
    replies: Vec<Case>,
    logits: Vec<f32>,
    distributions: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    settings: Value,
    #[serde(default)]
    tokens: Vec<u32>,
    #[serde(default)]
    probabilities: Vec<(usize, f64)>,
}

fn fixture() -> Fixture {
    serde_json::from_slice(&std::fs::read(fixture_file("../requests.json")).unwrap()).unwrap()
}

pub fn files_with(settings: &Value) -> ModelFiles {
    let folder = folder(&format!("generation_config_{:?}", std::thread::current().id()));
    std::fs::write(folder.join("config.json"), "{}").unwrap();
    std::fs::write(folder.join("generation_config.json"), settings.to_string()).unwrap();
    ModelFiles::open(folder).unwrap()
}

#[test]
fn biases_bans_and_least_lengths_give_the_tokens_of_transformers() -> Result<()> {
    let (model, Fixture { prompt, replies, .. }) = (model("qwen3"), fixture());
    let mut batch = SessionBatch::new(model.clone());
    for Case { settings, tokens, .. } in &replies {
        let files = files_with(settings);
        let request = Request::new(12, files.sampling()?).stop_at(files.end_tokens()?);
        assert_eq!(alone(&model, &prompt, request.clone())?.tokens()[prompt.len()..], *tokens, "{settings}");
        batch.join(session(&model, &prompt), request);
    }
    for ((session, _), case) in finish(&mut batch)?.iter().zip(&replies) {
        assert_eq!(session.tokens()[prompt.len()..], case.tokens, "{}", case.settings);
    }
    Ok(())
}

/// Fails unless `counts` could be draws with these probabilities, within five standard deviations of each.
#[track_caller]
pub fn assert_drawn(name: &str, counts: &[usize], probabilities: &[(usize, f64)]) {
    let draws = counts.iter().sum::<usize>() as f64;
    for (token, &count) in counts.iter().enumerate() {
        let (mean, slack) = match probabilities.iter().find(|&&(own, _)| own == token) {
            Some(&(_, p)) => (draws * p, 5. * (draws * p * (1. - p)).sqrt() + 2.),
            None => (0., 0.),
        };
        assert!((count as f64 - mean).abs() <= slack, "{name}: {token} came {count} times, not {mean}");
    }
}

#[test]
fn each_cutoff_draws_as_transformers_does() -> Result<()> {
    let (Fixture { logits, distributions, .. }, rng) = (fixture(), &mut Rng::new(0));
    for Case { settings, probabilities, .. } in distributions {
        let sampling = files_with(&settings).sampling()?;
        let mut counts = vec![0; logits.len()];
        for _ in 0..6000 {
            counts[sampling.choose(&logits, &[], rng)? as usize] += 1;
        }
        assert_drawn(&settings.to_string(), &counts, &probabilities);
    }
    Ok(())
}

#[test]
fn extreme_settings_draw_no_banned_token() -> Result<()> {
    let (mut logits, rng) = (vec![f32::NEG_INFINITY; 700], &mut Rng::new(0));
    (logits[300], logits[301], logits[650]) = (-3e38, 5., 4.);
    for temperature in [1e-300, 1e-40, 1., 3e38] {
        let hot = || Sampling::temperature(temperature);
        let cut =
            [hot().top_k(9), hot().top_p(1e-9), hot().min_p(1.), hot().typical_p(0.9), hot().eta_cutoff(0.9)];
        for sampling in cut.into_iter().chain([hot()]) {
            for _ in 0..20 {
                let token = sampling.choose(&logits, &[], rng)?;
                let possible: &[u32] = if temperature < 1. { &[301] } else { &[300, 301, 650] };
                assert!(possible.contains(&token), "{token} from {sampling:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn presence_and_frequency_penalties_count_only_the_reply() -> Result<()> {
    // The biases dwarf the model's own logits. Token 1 begins at 3,000, and token 2 at 1,750.
    let model = model("llama");
    let biased = || Sampling::greedy().logit_bias([(1, 3000.), (2, 1750.)]);
    let cases = [
        (biased().frequency_penalty(500.), [1, 1, 1, 2, 1, 2]),
        (biased().presence_penalty(1500.), [1, 2, 1, 1, 1, 1]),
        (biased().presence_penalty(1000.).frequency_penalty(200.), [1, 1, 2, 1, 1, 1]),
    ];
    for (sampling, tokens) in cases {
        assert_eq!(alone(&model, &[1; 9], Request::new(6, sampling))?.tokens()[9..], tokens);
    }
    Ok(())
}
