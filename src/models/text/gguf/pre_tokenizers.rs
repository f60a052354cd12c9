//! How byte-level tokenizers cut a text into words, by the names that GGUF has for those ways.

use serde_json::{Value, json};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// What may begin a word.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
/// DeepSeek's ranges of Chinese and Korean letters, which take in many other scripts.
const ASIAN: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
/// The letters with cases that the first DeepSeek knows, which no class of Unicode matches.
const CASED: &str = concat!(
    r"A-Za-z\x{b5}\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{1ba}\x{1bc}-\x{1bf}\x{1c4}-\x{293}\x{295}-\x{2af}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37b}-\x{37d}\x{37f}\x{386}\x{388}-\x{38a}\x{38c}\x{38e}-\x{3a1}",
    r"\x{3a3}-\x{3f5}\x{3f7}-\x{481}\x{48a}-\x{52f}\x{531}-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13f5}",
    r"\x{13f8}-\x{13fd}\x{1c90}-\x{1cba}\x{1cbd}-\x{1cbf}\x{1d00}-\x{1d2b}\x{1d6b}-\x{1d77}",
    r"\x{1d79}-\x{1d9a}\x{1e00}-\x{1f15}\x{1f18}-\x{1f1d}\x{1f20}-\x{1f45}\x{1f48}-\x{1f4d}",
    r"\x{1f50}-\x{1f57}\x{1f59}\x{1f5b}\x{1f5d}\x{1f5f}-\x{1f7d}\x{1f80}-\x{1fb4}\x{1fb6}-\x{1fbc}\x{1fbe}",
    r"\x{1fc2}-\x{1fc4}\x{1fc6}-\x{1fcc}\x{1fd0}-\x{1fd3}\x{1fd6}-\x{1fdb}\x{1fe0}-\x{1fec}",
    r"\x{1ff2}-\x{1ff4}\x{1ff6}-\x{1ffc}\x{2102}\x{2107}\x{210a}-\x{2113}\x{2115}\x{2119}-\x{211d}\x{2124}",
    r"\x{2126}\x{2128}\x{212a}-\x{212d}\x{212f}-\x{2134}\x{2139}\x{213c}-\x{213f}\x{2145}-\x{2149}\x{214e}",
    r"\x{2183}\x{2184}\x{2c00}-\x{2c7b}\x{2c7e}-\x{2ce4}\x{2ceb}-\x{2cee}\x{2cf2}\x{2cf3}\x{a640}-\x{a66d}",
    r"\x{a680}-\x{a69b}\x{a722}-\x{a76f}\x{a771}-\x{a787}\x{a78b}-\x{a78e}\x{ab70}-\x{abbf}",
    r"\x{fb00}-\x{fb06}\x{fb13}-\x{fb17}\x{ff21}-\x{ff3a}\x{ff41}-\x{ff5a}\x{10400}-\x{1044f}",
    r"\x{104b0}-\x{104d3}\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}\x{118a0}-\x{118df}",
    r"\x{1e900}-\x{1e943}",
);

pub(super) fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

/// Each pattern cuts up the pieces that those before it have left.
fn splits(patterns: &[&str]) -> Value {
    let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let steps: Vec<Value> = patterns.iter().map(split).chain([byte_level(false)]).collect();
    json!({"type": "Sequence", "pretokenizers": steps})
}

/// A pattern like GPT-4's: `words`, groups of up to so many `digits`, `punctuation` and white space.
fn like_gpt4(words: &str, digits: usize, punctuation: &str) -> Value {
    splits(&[&format!(r"{words}|\p{{N}}{{1,{digits}}}| ?{punctuation}|{SPACES}")])
}

/// Words that end where a capital follows a small letter.
fn camel_case(ending: &str) -> String {
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}")
}

/// The pre-tokenizer of this name, as `tokenizer.json` would have it.
pub(in crate::models::text) fn words(name: &str) -> Option<Value> {
    const PUNCTUATION: &str = r"[^\s\p{L}\p{N}]+[\r\n]*";
    const PUNCTUATION_AND_SLASHES: &str = r"[^\s\p{L}\p{N}]+[\r\n/]*";
    let letters = format!(r"{CONTRACTIONS}|{LEAD}\p{{L}}+");
    Some(match name {
        "default" => splits(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
        "falcon" => splits(&[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "jais" | "exaone4" | "gigachat" | "mellum" | "trillion"
        | "granite-docling" | "a.x-4.0" => byte_level(true),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" => {
            let digits = json!({"type": "Digits", "individual_digits": true});
            json!({"type": "Sequence", "pretokenizers": [digits, byte_level(true)]})
        }
        "bloom" | "poro-chat" | "gpt3-finnish" => splits(&[BLOOM]),
        "viking" => splits(&[BLOOM, r"\p{N}"]),
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "falcon-h1" | "midm-2.0" | "lfm2" | "smaug-bpe"
        | "dbrx" | "glm4" | "glm5" | "chatglm-bpe" => like_gpt4(&letters, 3, PUNCTUATION),
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "hunyuan" | "megrez" | "kormo" | "solar-open"
        | "grok-2" | "bailingmoe" | "bailingmoe2" | "llada-moe" => like_gpt4(&letters, 1, PUNCTUATION),
        "seed-coder" => like_gpt4(&letters, 1, r"[^\s\p{L}\p{N}]+"),
        "qwen35" => {
            like_gpt4(&format!(r"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+"), 1, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
        }
        "tekken" | "pixtral" => like_gpt4(&camel_case(""), 1, PUNCTUATION_AND_SLASHES),
        "gpt-4o" | "llama4" | "kanana2" | "minimax-m2" => {
            like_gpt4(&camel_case(&format!("{CONTRACTIONS}?")), 3, PUNCTUATION_AND_SLASHES)
        }
        "deepseek-llm" => {
            let signs = r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+";
            splits(&[r"[\r\n]", &format!(r"\s?[{CASED}]+"), signs, r"\s+\z", ASIAN, r"\p{N}+"])
        }
        "deepseek-coder" => splits(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, r"\p{N}"]),
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" => {
            let words =
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
            splits(&[r"\p{N}{1,3}", r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+", &format!("{words}|{SPACES}")])
        }
        _ => return None,
    })
}

/// Whether a prompt begins with the start token, if the file does not say.
pub(super) fn adds_start_token(name: &str) -> bool {
    ["llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral"]
        .contains(&name)
}

/// Whether a word that the vocabulary has is one token, even if no merges lead to it.
pub(super) fn ignores_merges(name: &str) -> bool {
    adds_start_token(name) || matches!(name, "glm4" | "glm5")
}
