//! How a GGUF file's model generates: its sampling, and the tokens at which llama.cpp ends a text.

use std::collections::BTreeMap;

use serde_json::Map;

use super::Gguf;
use crate::error::Result;
use crate::io::Config;

/// Keys after `general.sampling.`, and the fields of `generation_config.json` that they are.
const SAMPLING: [[&str; 2]; 4] =
    [["temp", "temperature"], ["top_k", "top_k"], ["top_p", "top_p"], ["min_p", "min_p"]];

/// A token that is spelt like one of these ends a text, whatever its type and its other roles.
const ENDS: &str = "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> \
    <|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> \
    <|tool_response> <｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>";

/// So do the tokens of these roles. If no key names one, it is found by its spellings.
const ROLES: [[&str; 2]; 6] = [
    ["eos", ""],
    ["eot", ""],
    ["eom", ""],
    ["fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"],
    ["fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"],
    ["fim_sep", "<|file_sep|> <|plamo:file_separator|>"],
];

impl Gguf {
    /// The sampling that it recommends, as a `generation_config.json`.
    pub fn generation_config(&self) -> Result<Config> {
        self.only("general.sampling.mirostat", &[0.into()])?;
        self.only("general.sampling.xtc_probability", &[0.into()])?;
        self.only("general.sampling.sequence", &[])?;
        let mut fields = Map::new();
        for [key, field] in SAMPLING {
            if let Some(value) = self.get(&format!("general.sampling.{key}"))? {
                fields.insert(field.into(), value);
            }
        }
        fields.insert("do_sample".into(), (!fields.is_empty()).into());
        if let Some(penalty) = self.get::<f64>("general.sampling.penalty_repeat")?.filter(|&it| it != 1.0) {
            fields.insert("repetition_penalty".into(), penalty.into());
        }
        let suppressed = self.metadata.items("tokenizer.ggml.suppress_tokens");
        fields.insert("suppress_tokens".into(), suppressed.filter(|id| id.is_u64()).collect());
        Ok(self.as_config(fields))
    }

    /// The tokens that its repetition penalty counts. `None` if it has no such penalty.
    pub fn penalty_last_n(&self) -> Result<Option<usize>> {
        const DEFAULT: i64 = 64;
        let is_penalized = self.get::<f64>("general.sampling.penalty_repeat")?.is_some_and(|it| it != 1.0);
        let last_n = self.get("general.sampling.penalty_last_n")?.unwrap_or(DEFAULT);
        // A negative number stands for the whole context.
        Ok(is_penalized.then(|| usize::try_from(last_n).unwrap_or(usize::MAX)))
    }

    pub(in crate::models) fn end_tokens(&self) -> Result<Vec<u32>> {
        let spellings = ROLES.iter().map(|[_, spellings]| *spellings).chain([ENDS]);
        let mut ids: BTreeMap<&str, Option<u32>> =
            spellings.flat_map(str::split_whitespace).map(|spelling| (spelling, None)).collect();
        for (id, token) in (0..).zip(self.metadata.items("tokenizer.ggml.tokens")) {
            if let Some(found) = token.as_str().and_then(|token| ids.get_mut(token)) {
                *found = Some(id);
            }
        }
        let mut ends = Vec::new();
        for [role, spellings] in ROLES {
            ends.extend(self.token(role)?.or_else(|| spellings.split_whitespace().find_map(|it| ids[it])));
        }
        for id in ENDS.split_whitespace().filter_map(|spelling| ids[spelling]) {
            if !ends.contains(&id) {
                ends.push(id);
            }
        }
        // In the vocabularies that have these markers, `<|end|>` parts the messages of one reply, and `</s>` is HTML.
        let has = |spelling: &str| ids[spelling].is_some();
        if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
            ends.retain(|&id| Some(id) != ids["<|end|>"]);
        }
        if has("<|tool_response>") {
            ends.retain(|&id| Some(id) != ids["</s>"]);
        }
        Ok(ends)
    }
}
