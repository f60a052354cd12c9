//! Texts and pairs of texts as an encoder's input.

use rayon::prelude::*;
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PaddingDirection, PostProcessor, TruncationDirection, TruncationParams};

use super::class::Class;
use super::declared::Table;
use super::{ROOM_TO_ENCODE, Tokenizer, failure};
use crate::error::{Error, Result};
use crate::memory::check_room;
use crate::models::ModelFiles;
use crate::models::encoder::batch::padded;
use crate::models::encoder::{self, Limit, TextBatch};
use crate::models::settings::sentence::SentenceFiles;

/// What a model's files say of its batches.
pub(super) struct Batching {
    padding: u32,
    truncation_side: TruncationDirection,
    has_type_ids: bool,
    /// The positions of the encoder that the tokenizer belongs to.
    context: usize,
    /// It goes before each text, or before the first of each pair.
    prompt: String,
    sentence: Option<SentenceFiles>,
}

impl Batching {
    pub fn of(
        tokenizer: &tokenizers::Tokenizer,
        files: &ModelFiles,
        settings: &Table,
        class: Class,
        padding: u32,
        sentence: Option<SentenceFiles>,
    ) -> Result<Self> {
        let truncation_side = match settings.get::<String>("truncation_side")?.as_deref() {
            Some("left") => TruncationDirection::Left,
            Some("right") => TruncationDirection::Right,
            Some(_) => return Err(settings.not_implemented("truncation_side")),
            None => tokenizer.get_truncation().map_or(TruncationDirection::Right, |stored| stored.direction),
        };
        // Only for these does padding at the start move a text to other positions.
        let counts_padding = files.is_of("bert") || files.is_of("distilbert");
        let pads_left = match settings.get::<String>("padding_side")? {
            Some(side) => side != "right",
            None => tokenizer
                .get_padding()
                .is_some_and(|stored| matches!(stored.direction, PaddingDirection::Left)),
        };
        if counts_padding && pads_left {
            return Err(settings.not_implemented("padding_side"));
        }
        let inputs: Option<Vec<String>> = settings.get("model_input_names")?;
        Ok(Self {
            padding,
            truncation_side,
            has_type_ids: inputs
                .map_or(class.has_type_ids(), |inputs| inputs.iter().any(|it| it == "token_type_ids")),
            context: encoder::context_of(files.config()).unwrap_or(usize::MAX),
            prompt: sentence.as_ref().map(SentenceFiles::default_prompt).transpose()?.unwrap_or_default(),
            sentence,
        })
    }
}

impl Tokenizer {
    /// The same tokenizer, which begins each text of a batch with the prompt of this name, such as `query`, in place of
    /// the default one. The prompts are those of sentence-transformers' files.
    ///
    /// # Errors
    /// If they have no such prompt, or their pooling would leave it out.
    pub fn with_prompt_name(mut self, name: &str) -> Result<Self> {
        let Some(sentence) = &self.batching.sentence else {
            return Err(Error::invalid_input(format_args!(
                "the model has no prompt `{name}`, since it has no modules.json"
            )));
        };
        self.batching.prompt = sentence.prompt(name, "the prompt's name")?;
        Ok(self)
    }

    /// The texts with the model's prompt and the special tokens that it expects around each, padded to one length.
    ///
    /// # Errors
    /// If one is too long and may not be truncated, if it is still longer than the context of the model's encoder, or as
    /// for [`encode`](Self::encode).
    pub fn encode_batch(&self, texts: &[impl AsRef<str>], limit: Limit) -> Result<TextBatch> {
        self.batch_of(texts.iter().map(|text| (text.as_ref(), None)).collect(), limit)
    }

    /// The same for pairs, such as a query and a passage. Truncation takes from the longer of the two.
    ///
    /// # Errors
    /// As for [`encode_batch`](Self::encode_batch).
    pub fn encode_pairs(
        &self,
        pairs: &[(impl AsRef<str>, impl AsRef<str>)],
        limit: Limit,
    ) -> Result<TextBatch> {
        self.batch_of(
            pairs.iter().map(|(first, second)| (first.as_ref(), Some(second.as_ref()))).collect(),
            limit,
        )
    }

    fn batch_of(&self, rows: Vec<(&str, Option<&str>)>, limit: Limit) -> Result<TextBatch> {
        let rows =
            rows.into_par_iter().map(|(first, second)| self.row(first, second, limit)).collect::<Vec<_>>();
        let rows = rows.into_iter().collect::<Result<Vec<_>>>()?;
        let tokens: Vec<&[u32]> = rows.iter().map(Encoding::get_ids).collect();
        let mut batch = TextBatch::from_tokens(&tokens, self.batching.padding)?;
        if self.batching.has_type_ids {
            batch.type_ids = padded(&Vec::from_iter(rows.iter().map(Encoding::get_type_ids)), 0)?;
        }
        Ok(batch)
    }

    fn row(&self, first: &str, second: Option<&str>, limit: Limit) -> Result<Encoding> {
        let encode = |text: &str| {
            check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
            self.inner.encode_fast(text, false).map_err(failure)
        };
        let Batching { truncation_side: direction, context, ref prompt, .. } = self.batching;
        let first = if prompt.is_empty() { encode(first)? } else { encode(&format!("{prompt}{first}"))? };
        let (mut first, mut second) = (first, second.map(encode).transpose()?);
        if let Some(second) = &mut second {
            second.set_type_ids(vec![1; second.len()]);
        }
        let specials =
            self.inner.get_post_processor().map_or(0, |frame| frame.added_tokens(second.is_some()));
        let tokens = specials + first.len() + second.as_ref().map_or(0, Encoding::len);
        let limit = match limit {
            Limit::AtMost(max_tokens) | Limit::TruncateTo(max_tokens) if max_tokens > context => {
                Limit::AtMost(context)
            }
            _ => limit,
        };
        match limit {
            Limit::AtMost(max_tokens) | Limit::TruncateTo(max_tokens) if tokens <= max_tokens => {}
            Limit::TruncateTo(max_tokens) if specials < max_tokens => {
                let to = TruncationParams {
                    max_length: max_tokens - specials,
                    direction,
                    ..TruncationParams::default()
                };
                (first, second) = truncate_encodings(first, second, &to).map_err(failure)?;
                // The crate keeps what it has cut off, and would frame each pair of such pieces.
                first.take_overflowing();
                if let Some(second) = &mut second {
                    second.take_overflowing();
                }
            }
            Limit::AtMost(context) | Limit::TruncateTo(context) => {
                return Err(Error::text_too_long(tokens, context));
            }
        }
        self.inner.post_process(first, second, true).map_err(failure)
    }
}
