//! The tokenizer that a GGUF file describes.

mod pre_tokenizers;

use std::collections::HashMap;

use pre_tokenizers::byte_level;
pub(super) use pre_tokenizers::words;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
};

use super::{SPACE, failure, part};
use crate::error::{Error, Result, short_name};
use crate::models::gguf::Gguf;

/// Some of the types of tokens.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// A longer token is not searched for the pairs that make it, which takes time in the square of its length.
const LONGEST_MERGED: usize = 256;

fn vocabulary(tokens: &[String]) -> Vocab {
    // Of equal tokens, the first counts.
    (0..tokens.len()).rev().map(|id| (tokens[id].clone(), id as u32)).collect()
}

/// With the merges that the file lists.
fn with_merges(gguf: &Gguf, tokens: &[String]) -> Result<BpeBuilder> {
    gguf.only("tokenizer.ggml.metaspace.prepend_scheme", &["never".into()])?;
    let pair =
        |merge: &String| merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
    let merges = gguf.list("tokenizer.ggml.merges")?.iter().map(pair).collect::<Option<Vec<_>>>();
    let merges = merges.ok_or_else(|| gguf.error("one of its tokenizer's merges is no pair"))?;
    let vocabulary = vocabulary(tokens);
    if merges.iter().any(|(left, right)| !vocabulary.contains_key(&format!("{left}{right}"))) {
        return Err(gguf.error("one of its tokenizer's merges gives no token"));
    }
    Ok(BPE::builder().vocab_and_merges(vocabulary, merges))
}

/// Returns whether a text begins with the start token by default, too.
fn byte_pairs(gguf: &Gguf, tokens: &[String]) -> Result<(Tokenizer, bool)> {
    let name: String = gguf.get("tokenizer.ggml.pre")?.unwrap_or_else(|| "default".to_owned());
    let words = words(&name).ok_or_else(|| {
        Error::unsupported(
            gguf.error(format!("its pre-tokenizer `{}` is not implemented", short_name(&name))),
        )
    })?;
    let model = with_merges(gguf, tokens)?.ignore_merges(pre_tokenizers::ignores_merges(&name));
    let mut tokenizer = Tokenizer::new(model.build().map_err(failure)?);
    if name.contains("qwen") {
        tokenizer.with_normalizer(part::<NormalizerWrapper>(json!({"type": "NFC"}))).map_err(failure)?;
    }
    tokenizer.with_pre_tokenizer(part::<PreTokenizerWrapper>(words));
    tokenizer.with_decoder(part::<DecoderWrapper>(byte_level(true)));
    Ok((tokenizer, pre_tokenizers::adds_start_token(&name)))
}

fn replace(from: &str, to: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

pub(super) fn sentence_piece_decoder(add_prefix_space: bool) -> Option<DecoderWrapper> {
    let mut decoders = vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if add_prefix_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    part(json!({"type": "Sequence", "decoders": decoders}))
}

/// SentencePiece joins the neighbours whose union has the highest score, which is BPE with the merges in that order.
fn sentence_piece(gguf: &Gguf, tokens: &[String], types: &[i32]) -> Result<Tokenizer> {
    let scores: Vec<f32> = gguf.list("tokenizer.ggml.scores")?;
    let vocabulary = vocabulary(tokens);
    let mut merged: Vec<usize> =
        (0..tokens.len()).filter(|&id| types.get(id).is_none_or(|&kind| kind == NORMAL)).collect();
    let score = |id: usize| scores.get(id).copied().unwrap_or(0.0);
    merged.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
    let mut merges = Vec::new();
    for token in merged.into_iter().map(|id| &tokens[id]).filter(|token| token.len() <= LONGEST_MERGED) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let known =
            halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
        merges.extend(known.map(|(left, right)| (left.to_owned(), right.to_owned())));
    }
    let add_prefix_space = gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    like_sentence_piece(BPE::builder().vocab_and_merges(vocabulary, merges), tokens, types, add_prefix_space)
}

/// One that merges the characters of a whole text, and spells with bytes those that it lacks.
fn like_sentence_piece(
    model: BpeBuilder,
    tokens: &[String],
    types: &[i32],
    add_prefix_space: bool,
) -> Result<Tokenizer> {
    let mut model = model.byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = types.iter().position(|&kind| kind == UNKNOWN).and_then(|id| tokens.get(id)) {
        model = model.unk_token(unknown.clone());
    }
    let mut normalizers = vec![replace(" ", SPACE)];
    if add_prefix_space {
        normalizers.push(json!({"type": "Prepend", "prepend": SPACE}));
    }
    let mut tokenizer = Tokenizer::new(model.build().map_err(failure)?);
    let normalizer = part::<NormalizerWrapper>(json!({"type": "Sequence", "normalizers": normalizers}));
    tokenizer.with_normalizer(normalizer).map_err(failure)?;
    tokenizer.with_decoder(sentence_piece_decoder(add_prefix_space));
    Ok(tokenizer)
}

/// What goes around a prompt.
fn frame(gguf: &Gguf, tokens: &[String], starts_by_default: bool) -> Result<Option<PostProcessorWrapper>> {
    let is_gemma4 = gguf.metadata.get("tokenizer.ggml.model").is_some_and(|model| model == "gemma4");
    let mut specials = HashMap::new();
    let mut pieces = |role: &'static str, by_default| -> Result<Option<Value>> {
        let is_added = gguf.get(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(by_default);
        // Gemma 4 needs its start token, and llama.cpp adds it even for the files that say otherwise.
        let is_added = is_added || role == "bos" && is_gemma4;
        let Some(id) = gguf.token(role)?.filter(|_| is_added) else { return Ok(None) };
        let token = tokens
            .get(id as usize)
            .ok_or_else(|| gguf.error(format!("it has no token {id}, its `{role}`")))?;
        specials.insert(role, json!({"id": role, "ids": [id], "tokens": [token]}));
        Ok(Some(json!({"SpecialToken": {"id": role, "type_id": 0}})))
    };
    let text = |id| Some(json!({"Sequence": {"id": id, "type_id": 0}}));
    let single: Vec<Value> =
        [pieces("bos", starts_by_default)?, text("A"), pieces("eos", false)?].into_iter().flatten().collect();
    let pair: Vec<Value> = single.iter().cloned().chain(text("B")).collect();
    Ok(part(
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": specials}),
    ))
}

pub(super) fn tokenizer(gguf: &Gguf) -> Result<Tokenizer> {
    gguf.only("tokenizer.ggml.clean_spaces", &[false.into()])?;
    let tokens: Vec<String> = gguf.list("tokenizer.ggml.tokens")?;
    let types: Vec<i32> = gguf.list("tokenizer.ggml.token_type")?;
    let (mut tokenizer, starts) = match &gguf.get::<String>("tokenizer.ggml.model")?.unwrap_or_default()[..] {
        "" | "none" | "no_vocab" => return Err(gguf.error("it has no tokenizer")),
        "gpt2" => byte_pairs(gguf, &tokens)?,
        "llama" => (sentence_piece(gguf, &tokens, &types)?, true),
        "gemma4" => (like_sentence_piece(with_merges(gguf, &tokens)?, &tokens, &types, false)?, true),
        other => {
            return Err(Error::unsupported(
                gguf.error(format!("its tokenizer `{}` is not implemented", short_name(other))),
            ));
        }
    };
    // Phi-3's markers swallow the white space after them, which no key of the file says.
    let is_phi3 = gguf.get::<String>("general.architecture")?.is_some_and(|name| name == "phi3") && starts;
    // llama.cpp makes a control token of each end token. One that the template does not write may be a word, as `</s>` is.
    let template: String = gguf.get("tokenizer.chat_template")?.unwrap_or_default();
    let ends: Vec<&String> = gguf.end_tokens()?.iter().filter_map(|&id| tokens.get(id as usize)).collect();
    let added_token = |(token, &kind): (&String, &i32)| {
        let kind = if ends.contains(&token) && template.contains(token) { CONTROL } else { kind };
        let strips = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&&token[..]);
        let is_added = matches!(kind, UNKNOWN | CONTROL | USER_DEFINED);
        is_added
            .then(|| AddedToken::from(token.clone(), kind != USER_DEFINED).normalized(false).rstrip(strips))
    };
    let added = tokens.iter().zip(&types).filter_map(added_token);
    tokenizer.add_tokens(added).map_err(failure)?;
    tokenizer.with_post_processor(frame(gguf, &tokens, starts)?);
    Ok(tokenizer)
}
