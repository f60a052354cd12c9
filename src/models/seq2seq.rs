//! What T5 and Whisper share: their loss, and generating from a decoder.

use super::encoder::TextBatch;
use super::session::Request;
use super::{Batch, Decode, Logits, Tokens};
use crate::nn::unreduced;
use crate::prelude::*;
use crate::tensor::on_no_device;

/// The mean cross-entropy of the targets' tokens, each given `start` and those before it. `scores` runs the decoder.
pub(super) fn loss(targets: &TextBatch, start: u32, scores: impl FnOnce(&Tokens) -> Logits) -> Tensor<()> {
    let len = targets.tokens.size::<1>();
    let start = Tokens::full_sized(sizes![targets.tokens.size::<0>(), super::Seq::size(1)], start);
    let inputs =
        Tensor::cat_all::<1, super::Seq>(&[start, targets.tokens.clone()]).narrow_sized::<1, _>(0, len);
    let losses = unreduced::cross_entropy(&scores(&inputs), &targets.tokens);
    targets.mask().select(&losses, 0.0).sum_all() / targets.lengths.cast::<f32>().sum_all()
}

/// The scores after some more tokens of one sequence.
pub(super) fn scores_after(decode: &mut Decode, tokens: &[u32]) -> Result<Vec<f32>> {
    let scores: Tensor<shape![Batch, super::Vocab]> =
        decode.step(&on_no_device(tokens.to_vec(), &[1, tokens.len()]))?;
    scores.to_vec()
}

/// The tokens that follow `prompt`, up to `end` or until there are `capacity` in all. `adjust` may change each
/// step's scores, and is told how many tokens have come.
pub(super) fn generate(
    mut decode: Decode,
    (prompt, end): (&[u32], u32),
    capacity: usize,
    mut request: Request,
    adjust: impl Fn(&mut [f32], usize),
) -> Result<Vec<u32>> {
    request.check()?;
    let mut tokens = prompt.to_vec();
    let mut seen = 0;
    while !request.is_spent() && tokens.len() < capacity {
        let mut scores = scores_after(&mut decode, &tokens[seen..])?;
        seen = tokens.len();
        adjust(&mut scores, seen - prompt.len());
        match request.choose(&scores, &tokens)? {
            token if token == end || request.ends_at(token) => break,
            token => tokens.push(token),
        }
    }
    Ok(tokens.split_off(prompt.len()))
}
