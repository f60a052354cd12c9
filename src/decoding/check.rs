//! A test for the authors of language models.

use super::engine::{Engine, Model};
use super::sequence::Sequence;
use super::{LanguageModel, Tokens};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::module::as_if_evaluating;
use crate::tensor::{on_no_device, shape_error};

/// The lengths at which two sequences are compared: a prompt, single tokens, and a prompt that crosses a page.
const LENGTHS: [[usize; 2]; 4] = [[5, 3], [6, 4], [7, 37], [8, 38]];

/// How far the logits of two sessions that share their passes are from those of `forward`, as a share of the largest logit.
///
/// It finds what no error can: a model that ignores its [`Positions`](crate::nn::Positions), or keeps too little in its cache.
/// With f32 weights and products, a right model stays below 1e-4.
///
/// # Errors
/// If the model fails.
pub fn check_decoding(model: &dyn LanguageModel) -> Result<f32> {
    let forward = |tokens: &[u32]| {
        let tokens: Tokens = on_no_device(tokens.to_vec(), &[1, tokens.len()]);
        let last = || model.forward(&tokens).at::<1>(tokens.size::<1>().get() - 1);
        shape_error::attempt(|| as_if_evaluating(last)).map_err(Error::model_failed)?.to_vec()
    };
    let vocabulary = forward(&[0])?.len().max(1);
    let engine = Engine::new(Model::Borrowed(model), DType::F32);
    let mut sequences = [Sequence::default(), Sequence::default()];
    let (mut largest, mut furthest) = (f32::MIN_POSITIVE, 0.0_f32);
    for lengths in LENGTHS {
        for (which, sequence) in sequences.iter_mut().enumerate() {
            for position in sequence.tokens.len()..lengths[which].min(model.context()) {
                sequence.extend(&[((7 * position + 3 * which + 1) % vocabulary) as u32]);
            }
            engine.check_length(sequence)?;
        }
        while sequences.iter().any(|sequence| sequence.logits.is_none()) {
            engine.with_runner(|runner| runner.step(&mut sequences.each_mut(), true))?;
        }
        for sequence in &sequences {
            let found = sequence.logits.as_ref().expect("it has been read").on_host()?.to_vec::<f32>()?;
            for (found, wanted) in found.into_iter().zip(forward(&sequence.tokens)?) {
                // A model may rule a token out with minus infinity, and `max` would skip a NaN.
                let distance = if found == wanted { 0.0 } else { (found - wanted).abs() };
                furthest = if distance.is_nan() { f32::INFINITY } else { furthest.max(distance) };
                if wanted.is_finite() {
                    largest = largest.max(wanted.abs());
                }
            }
        }
    }
    Ok(furthest / largest)
}
