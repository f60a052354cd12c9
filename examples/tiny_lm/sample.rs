//! Writing text, a byte at a time.

use shapewise::prelude::*;

use crate::model::{CONTEXT, Gpt};
use crate::options::Options;

dim!(Candidates);

/// The prompt, and what the model continues it with.
pub fn sample(model: &Gpt, options: &Options, rng: &mut Rng) -> Result<Vec<u8>> {
    let mut text = options.prompt.clone().into_bytes();
    for _ in 0..options.generate {
        let mut window = text[text.len().saturating_sub(CONTEXT)..].to_vec();
        // No position sees a later one, so padding changes nothing, and a few plans serve all lengths.
        let (last, padded) = (window.len() - 1, window.len().next_multiple_of(32));
        window.resize(padded, 0);
        let logits = model.forward(&Tensor::from_vec(window, [1, padded])?).at::<1>(last).at::<0>(0);
        let (best, bytes) = logits.topk_sized::<0, _>(Candidates::size(options.top_k.min(logits.len())));
        eval((&best, &bytes))?;
        text.push(bytes.to_vec()?[choose(&best.to_vec()?, options.temperature, rng)] as u8);
    }
    Ok(text)
}

/// A position among `logits`, which are in decreasing order.
fn choose(logits: &[f32], temperature: f64, rng: &mut Rng) -> usize {
    if temperature == 0.0 {
        return 0;
    }
    let weights: Vec<f64> =
        logits.iter().map(|logit| (f64::from(logit - logits[0]) / temperature).exp()).collect();
    let mut left = rng.uniform() * weights.iter().sum::<f64>();
    let is_chosen = |weight: &f64| {
        left -= weight;
        left < 0.0
    };
    weights.iter().position(is_chosen).unwrap_or(0)
}
