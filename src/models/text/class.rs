//! transformers 5 takes the vocabulary from `tokenizer.json`, but lets the tokenizer's class and the keys of
//! `tokenizer_config.json` decide how a text is normalized, cut into words and framed.

use serde_json::{Value, json};
use tokenizers::normalizers::BertNormalizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::processors::roberta::RobertaProcessing;
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
};

use super::declared::Table;
use super::gguf::words;
use super::{SPACE, failure, part};
use crate::error::{Error, Result};
use crate::models::ModelFiles;
use crate::models::fields::Fields;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Bert,
    MpNet,
    Roberta,
    XlmRoberta,
    T5,
    Llama,
    Gemma,
    Qwen2,
    Gpt2,
    GptNeoX,
    /// `tokenizer.json` as it is.
    Generic,
    /// That of another architecture. The usual keys apply to those steps of the file that have them.
    Other,
}

/// The steps within a normalizer or a pre-tokenizer, which may be a sequence of them.
fn steps(mut part: Value) -> Vec<Value> {
    for list in ["normalizers", "pretokenizers"] {
        if let Some(Value::Array(inner)) = part.get_mut(list).map(Value::take) {
            return inner.into_iter().flat_map(steps).collect();
        }
    }
    if part.is_null() { Vec::new() } else { vec![part] }
}

fn normalizers(tokenizer: &Tokenizer) -> Vec<Value> {
    steps(json!(tokenizer.get_normalizer()))
}

fn pre_tokenizers(tokenizer: &Tokenizer) -> Vec<Value> {
    steps(json!(tokenizer.get_pre_tokenizer()))
}

fn set_normalizers(tokenizer: &mut Tokenizer, steps: Vec<Value>) -> Result<()> {
    let normalizer: Option<NormalizerWrapper> =
        if steps.is_empty() { None } else { part(json!({"type": "Sequence", "normalizers": steps})) };
    tokenizer.with_normalizer(normalizer).map(drop).map_err(failure)
}

fn set_pre_tokenizers(tokenizer: &mut Tokenizer, steps: Vec<Value>) {
    tokenizer
        .with_pre_tokenizer(part::<PreTokenizerWrapper>(json!({"type": "Sequence", "pretokenizers": steps})));
}

fn is_byte_level(tokenizer: &Tokenizer) -> bool {
    pre_tokenizers(tokenizer).iter().any(|step| step["type"] == "ByteLevel")
}

/// A switch of the step that turns a text into bytes.
fn byte_level_switch(tokenizer: &Tokenizer, switch: &str) -> bool {
    pre_tokenizers(tokenizer).iter().any(|step| step["type"] == "ByteLevel" && step[switch] == true)
}

/// The other steps stay. transformers would drop those that its class lacks, such as SmolLM's split of digits, and so
/// give tokens that the model was not trained on.
fn set_byte_level_switch(tokenizer: &mut Tokenizer, switch: &str, is_on: bool) {
    let mut steps = pre_tokenizers(tokenizer);
    let byte_level = steps.iter_mut().find(|step| step["type"] == "ByteLevel");
    if let Some(step) = byte_level.filter(|step| step[switch] != is_on) {
        step[switch] = is_on.into();
        set_pre_tokenizers(tokenizer, steps);
    }
}

fn set_bert_normalizer(tokenizer: &mut Tokenizer, settings: &Table, default: BertNormalizer) -> Result<()> {
    let normalizer = BertNormalizer::new(
        default.clean_text,
        settings.get("tokenize_chinese_chars")?.unwrap_or(default.handle_chinese_chars),
        settings.get("strip_accents")?.or(default.strip_accents),
        settings.get("do_lower_case")?.unwrap_or(default.lowercase),
    );
    tokenizer.with_normalizer(Some(normalizer)).map(drop).map_err(failure)
}

/// SentencePiece's way: its table of characters, and words at any white space.
fn set_unigram_steps(tokenizer: &mut Tokenizer, add_prefix_space: bool) -> Result<()> {
    let table = normalizers(tokenizer).into_iter().find(|step| step["type"] == "Precompiled");
    set_normalizers(tokenizer, Vec::from_iter(table))?;
    let scheme = if add_prefix_space { "always" } else { "never" };
    let spaces = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": true});
    set_pre_tokenizers(tokenizer, vec![json!({"type": "WhitespaceSplit"}), spaces.clone()]);
    tokenizer.with_decoder(part::<DecoderWrapper>(spaces));
    Ok(())
}

fn set_llama_steps(tokenizer: &mut Tokenizer, add_prefix_space: bool, is_legacy: bool) -> Result<()> {
    let scheme = match (add_prefix_space, is_legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    set_normalizers(tokenizer, Vec::new())?;
    let spaces = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
    set_pre_tokenizers(tokenizer, vec![spaces]);
    tokenizer.with_decoder(super::gguf::sentence_piece_decoder(add_prefix_space));
    Ok(())
}

/// Makes it lower the case before all else, as sentence-transformers' `do_lower_case` does.
pub(super) fn lower_case(tokenizer: &mut Tokenizer) -> Result<()> {
    let mut steps = normalizers(tokenizer);
    if steps.iter().any(|step| step["type"] == "Lowercase" || step["lowercase"] == true) {
        return Ok(());
    }
    steps.insert(0, json!({"type": "Lowercase"}));
    set_normalizers(tokenizer, steps)
}

impl Class {
    pub fn named(name: &str) -> Self {
        match name.trim_end_matches("Fast") {
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" | "MobileBertTokenizer" => {
                Self::Bert
            }
            "MPNetTokenizer" => Self::MpNet,
            "RobertaTokenizer" => Self::Roberta,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            "T5Tokenizer" => Self::T5,
            "LlamaTokenizer" => Self::Llama,
            "GemmaTokenizer" => Self::Gemma,
            "Qwen2Tokenizer" => Self::Qwen2,
            "GPT2Tokenizer" | "WhisperTokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "PreTrainedTokenizer" | "TokenizersBackend" => Self::Generic,
            _ => Self::Other,
        }
    }

    /// The name of the class that the files declare.
    pub fn declared(files: &ModelFiles, settings: &Table) -> Result<Option<String>> {
        match settings.get("tokenizer_class")? {
            Some(name) => Ok(Some(name)),
            None => files.config().optional("tokenizer_class"),
        }
    }

    /// The one that `AutoTokenizer` chooses.
    pub fn of(files: &ModelFiles, settings: &Table) -> Result<Self> {
        if files.gguf().is_some() {
            return Ok(Self::Generic);
        }
        let model_type = files.config().or("model_type", String::new())?;
        Ok(match (&model_type[..], Self::declared(files, settings)?) {
            // For these it does not trust the files.
            ("mistral" | "modernbert" | "phi3", _) => Self::Generic,
            ("qwen2", _) => Self::Qwen2,
            (_, Some(name)) => Self::named(&name),
            ("bert" | "distilbert", None) => Self::Bert,
            ("mpnet", None) => Self::MpNet,
            ("roberta", None) => Self::Roberta,
            ("xlm-roberta", None) => Self::XlmRoberta,
            ("t5", None) => Self::T5,
            ("gemma2" | "gemma3_text", None) => Self::Gemma,
            ("qwen3" | "qwen3_moe", None) => Self::Qwen2,
            ("gpt2" | "whisper", None) => Self::Gpt2,
            ("mamba", None) => Self::GptNeoX,
            ("llama" | "smollm3", None) => Self::Generic,
            (_, None) => Self::Other,
        })
    }

    /// Whether the file's vocabulary is of its kind. Some files name a class whose steps would make nonsense of theirs.
    pub fn fits(self, tokenizer: &Tokenizer) -> bool {
        let model = tokenizer.get_model();
        match self {
            Self::Bert | Self::MpNet => matches!(model, ModelWrapper::WordPiece(_)),
            Self::XlmRoberta | Self::T5 => matches!(model, ModelWrapper::Unigram(_)),
            Self::Llama | Self::Gemma => matches!(model, ModelWrapper::BPE(_)) && !is_byte_level(tokenizer),
            Self::Roberta | Self::Qwen2 | Self::Gpt2 | Self::GptNeoX => is_byte_level(tokenizer),
            Self::Generic | Self::Other => true,
        }
    }

    /// Its special tokens where the files name no others, in the order of [`ROLES`](super::declared::ROLES). An empty
    /// one is none.
    pub fn special_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::MpNet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Roberta | Self::XlmRoberta => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Qwen2 => ["", END, END, "", END, "", ""],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::GptNeoX => [END, END, END, "", "<|padding|>", "", ""],
            Self::Generic | Self::Other => [""; 7],
        }
    }

    /// Whether a model is told which text of a pair each token is from, unless `model_input_names` says otherwise.
    pub fn has_type_ids(self) -> bool {
        matches!(self, Self::Bert | Self::Other)
    }

    /// Gives `tokenizer` its normalizer, its pre-tokenizer and its decoder.
    pub fn set_steps(self, tokenizer: &mut Tokenizer, settings: &Table) -> Result<()> {
        let add_prefix_space: Option<bool> = settings.get("add_prefix_space")?;
        match self {
            Self::Bert | Self::MpNet => {
                // Without the settings, only `tokenizer.json` tells whether the model knows capitals.
                let default = match tokenizer.get_normalizer() {
                    Some(&NormalizerWrapper::BertNormalizer(stored)) if settings.is_absent() => stored,
                    _ => BertNormalizer::default(),
                };
                set_bert_normalizer(tokenizer, settings, default)?;
                tokenizer.with_pre_tokenizer(Some(tokenizers::pre_tokenizers::bert::BertPreTokenizer));
                tokenizer.with_decoder(Some(tokenizers::decoders::wordpiece::WordPiece::default()));
            }
            Self::T5 => set_unigram_steps(tokenizer, true)?,
            Self::XlmRoberta => set_unigram_steps(tokenizer, add_prefix_space.unwrap_or(true))?,
            Self::Llama => {
                let is_legacy = settings.get("legacy")?.unwrap_or(false);
                set_llama_steps(tokenizer, add_prefix_space.unwrap_or(true), is_legacy)?;
            }
            Self::Roberta | Self::Gpt2 | Self::GptNeoX | Self::Qwen2 => {
                if self == Self::Qwen2 {
                    tokenizer.with_pre_tokenizer(words("qwen2").and_then(part::<PreTokenizerWrapper>));
                }
                if matches!(self, Self::Qwen2 | Self::GptNeoX) {
                    set_normalizers(tokenizer, vec![json!({"type": "NFC"})])?;
                }
                if !settings.is_absent() {
                    set_byte_level_switch(tokenizer, "add_prefix_space", add_prefix_space.unwrap_or(false));
                }
                if self == Self::Roberta {
                    set_byte_level_switch(
                        tokenizer,
                        "trim_offsets",
                        settings.get("trim_offsets")?.unwrap_or(true),
                    );
                }
            }
            Self::Other => {
                if let Some(&NormalizerWrapper::BertNormalizer(stored)) = tokenizer.get_normalizer() {
                    set_bert_normalizer(tokenizer, settings, stored)?;
                }
                if let Some(add_prefix_space) = add_prefix_space {
                    set_byte_level_switch(tokenizer, "add_prefix_space", add_prefix_space);
                }
            }
            Self::Gemma | Self::Generic => {}
        }
        Ok(())
    }

    /// Gives `tokenizer` what goes around a text. `role` finds a special token, such as the `cls_token`.
    pub fn set_frame(self, tokenizer: &mut Tokenizer, role: impl Fn(&str) -> Option<String>) -> Result<()> {
        let token = |name: &str| {
            let found = role(name).and_then(|token| Some((tokenizer.token_to_id(&token)?, token)));
            let (id, token) = found.ok_or_else(|| Error::tokenizer(format_args!("it has no `{name}`")))?;
            Ok::<_, Error>((token, id))
        };
        let frame: Option<PostProcessorWrapper> = match self {
            Self::Bert => Some(BertProcessing::new(token("sep_token")?, token("cls_token")?).into()),
            Self::Roberta | Self::MpNet => {
                let frame = RobertaProcessing::new(token("sep_token")?, token("cls_token")?)
                    .trim_offsets(self == Self::MpNet || byte_level_switch(tokenizer, "trim_offsets"))
                    .add_prefix_space(byte_level_switch(tokenizer, "add_prefix_space"));
                Some(frame.into())
            }
            Self::XlmRoberta => Some(
                RobertaProcessing::new(token("eos_token")?, token("bos_token")?).trim_offsets(false).into(),
            ),
            Self::T5 => {
                let mut template = TemplateProcessing::builder();
                template
                    .try_single("$A </s>")
                    .and_then(|it| it.try_pair("$A </s> $B </s>"))
                    .map_err(Error::tokenizer)?;
                template.special_tokens(vec![("</s>", token("eos_token")?.1)]);
                Some(template.build().map_err(Error::tokenizer)?.into())
            }
            Self::GptNeoX => None,
            _ => return Ok(()),
        };
        tokenizer.with_post_processor(frame);
        Ok(())
    }
}

/// Mistral's files once had a wrong pattern for words, which `fix_mistral_regex` replaces.
pub(super) fn fix_mistral_regex(
    tokenizer: &mut Tokenizer,
    files: &ModelFiles,
    settings: &Table,
) -> Result<()> {
    if files.is_of("mistral") && settings.get("fix_mistral_regex")? == Some(true) && is_byte_level(tokenizer)
    {
        tokenizer.with_pre_tokenizer(words("tekken").and_then(part::<PreTokenizerWrapper>));
    }
    Ok(())
}
