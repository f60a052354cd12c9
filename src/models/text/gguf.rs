//! The tokenizer that a GGUF file describes.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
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

fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// How a byte-level tokenizer cuts a text into words, by the name that GGUF has for that way.
pub(super) fn words(name: &str) -> Option<Value> {
    const ENDINGS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let cased = |ending: &str| format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
    let uncased = format!(r"{ENDINGS}|{LEAD}\p{{L}}+");
    // Words, the most digits in a group, and what may trail punctuation.
    let (words, digits, trail) = match name {
        "gpt-2" => return Some(byte_level(true)),
        "default" => {
            let words = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
            let mut steps = Vec::from([r"[\p{P}$+<=>^~|]+", words, r"\p{N}+", "[0-9]{3}"].map(split));
            steps.push(byte_level(false));
            return Some(json!({"type": "Sequence", "pretokenizers": steps}));
        }
        "smollm" => {
            let digits = json!({"type": "Digits", "individual_digits": true});
            return Some(json!({"type": "Sequence", "pretokenizers": [digits, byte_level(true)]}));
        }
        "llama3" | "llama-v3" | "llama-bpe" | "smaug-bpe" | "dbrx" => (uncased, 3, ""),
        "qwen2" | "deepseek-r1-qwen" => (uncased, 1, ""),
        "tekken" => (cased(""), 1, "/"),
        "gpt-4o" => (cased(&format!("{ENDINGS}?")), 3, "/"),
        _ => return None,
    };
    let pattern = format!(
        r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{trail}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    Some(json!({"type": "Sequence", "pretokenizers": [split(&pattern), byte_level(false)]}))
}

fn vocabulary(tokens: &[String]) -> Vocab {
    // Of equal tokens, the first counts.
    (0..tokens.len()).rev().map(|id| (tokens[id].clone(), id as u32)).collect()
}

/// Returns whether a text begins with the start token by default, too.
fn byte_pairs(gguf: &Gguf, tokens: &[String]) -> Result<(Tokenizer, bool)> {
    let name: String = gguf.get("tokenizer.ggml.pre")?.unwrap_or_else(|| "default".to_owned());
    gguf.only("tokenizer.ggml.metaspace.prepend_scheme", &["never".into()])?;
    let words = words(&name).ok_or_else(|| {
        Error::unsupported(
            gguf.error(format!("its pre-tokenizer `{}` is not implemented", short_name(&name))),
        )
    })?;
    let pair =
        |merge: &String| merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
    let merges = gguf.list("tokenizer.ggml.merges")?.iter().map(pair).collect::<Option<Vec<_>>>();
    let merges = merges.ok_or_else(|| gguf.error("one of its tokenizer's merges is no pair"))?;
    let vocabulary = vocabulary(tokens);
    if merges.iter().any(|(left, right)| !vocabulary.contains_key(&format!("{left}{right}"))) {
        return Err(gguf.error("one of its tokenizer's merges gives no token"));
    }
    let is_like_llama = name.starts_with("llama") || name == "tekken";
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(is_like_llama);
    let mut tokenizer = Tokenizer::new(model.build().map_err(failure)?);
    if name.contains("qwen") {
        tokenizer.with_normalizer(part::<NormalizerWrapper>(json!({"type": "NFC"}))).map_err(failure)?;
    }
    tokenizer.with_pre_tokenizer(part::<PreTokenizerWrapper>(words));
    tokenizer.with_decoder(part::<DecoderWrapper>(byte_level(true)));
    Ok((tokenizer, is_like_llama))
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
    let mut model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).fuse_unk(true);
    if let Some(unknown) = types.iter().position(|&kind| kind == UNKNOWN).and_then(|id| tokens.get(id)) {
        model = model.unk_token(unknown.clone());
    }
    let add_prefix_space = gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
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
    let mut specials = HashMap::new();
    let mut pieces = |role: &'static str, by_default| -> Result<Option<Value>> {
        let is_added = gguf.get(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(by_default);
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
