//! Texts and pairs of texts as an encoder's input, and where their tokens come from.

use std::ops::Range;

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
use crate::models::encoder::{self, Limit, Offset, TextBatch};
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

/// The tokens of one text, with nothing around them.
#[derive(Clone)]
struct Piece<'a> {
    text: &'a str,
    /// The bytes of the prompt that was encoded before the text.
    prompt_len: usize,
    encoding: Encoding,
}

impl Piece<'_> {
    /// The bytes of the text for each token, or `None` for a token of the prompt.
    fn offsets(&self) -> impl Iterator<Item = Option<Range<usize>>> {
        self.encoding.get_offsets().iter().map(|&(start, end)| {
            if start < self.prompt_len && end <= self.prompt_len {
                return None;
            }
            // The crate trims white space as if each of its characters were one byte.
            let start = self.text.floor_char_boundary(start.saturating_sub(self.prompt_len));
            Some(start..self.text.ceil_char_boundary(end.saturating_sub(self.prompt_len)).max(start))
        })
    }
}

/// A text or a pair, with the special tokens around it.
struct Row {
    encoding: Encoding,
    offsets: Vec<Option<Offset>>,
}

impl Tokenizer {
    /// The tokens of [`encode`](Self::encode), each with the bytes of `text` that it stands for. Those are whole characters,
    /// so tokens that share a character each have all of it. A batch has them in [`TextBatch::offsets`].
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    #[doc(alias = "return_offsets_mapping")]
    pub fn encode_with_offsets(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let piece = self.piece("", text)?;
        Ok(piece.encoding.get_ids().iter().copied().zip(piece.offsets().flatten()).collect())
    }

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

    /// A row for each window of `passage`, with `question` before it. A row has at most `max_tokens`, and a window shares
    /// up to `overlap` tokens with the next.
    pub(in crate::models) fn encode_windows(
        &self,
        question: &str,
        passage: &str,
        max_tokens: usize,
        overlap: usize,
    ) -> Result<impl Iterator<Item = Result<TextBatch>>> {
        let (question, mut passage) =
            (self.piece(&self.batching.prompt, question)?, self.piece("", passage)?);
        let taken = self.special_tokens(true) + question.encoding.len();
        if taken >= max_tokens {
            return Err(Error::invalid_input(format_args!(
                "the question takes {taken} tokens, which leaves none of {max_tokens} for the passage"
            )));
        }
        let room = max_tokens - taken;
        passage.encoding.truncate(room, overlap.min(room / 2), TruncationDirection::Right);
        let later = passage.encoding.take_overflowing();
        let Piece { text, prompt_len, encoding: first } = passage;
        Ok([first].into_iter().chain(later).map(move |encoding| {
            self.batch(vec![self.framed(question.clone(), Some(Piece { text, prompt_len, encoding }))?])
        }))
    }

    fn batch_of(&self, rows: Vec<(&str, Option<&str>)>, limit: Limit) -> Result<TextBatch> {
        let rows =
            rows.into_par_iter().map(|(first, second)| self.row(first, second, limit)).collect::<Vec<_>>();
        self.batch(rows.into_iter().collect::<Result<_>>()?)
    }

    fn batch(&self, rows: Vec<Row>) -> Result<TextBatch> {
        let tokens: Vec<&[u32]> = rows.iter().map(|row| row.encoding.get_ids()).collect();
        let mut batch = TextBatch::from_tokens(&tokens, self.batching.padding)?;
        if self.batching.has_type_ids {
            batch.type_ids = padded(&Vec::from_iter(rows.iter().map(|row| row.encoding.get_type_ids())), 0)?;
        }
        batch.offsets = rows.into_iter().map(|row| row.offsets).collect();
        Ok(batch)
    }

    fn piece<'a>(&self, prompt: &str, text: &'a str) -> Result<Piece<'a>> {
        check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
        let encoding = self.inner.encode([prompt, text].concat(), false).map_err(failure)?;
        Ok(Piece { text, prompt_len: prompt.len(), encoding })
    }

    /// How many go around a text or a pair.
    fn special_tokens(&self, is_pair: bool) -> usize {
        self.inner.get_post_processor().map_or(0, |frame| frame.added_tokens(is_pair))
    }

    fn framed(&self, first: Piece, second: Option<Piece>) -> Result<Row> {
        // They are taken before the framing, which would trim them a second time.
        let mut of_texts = Vec::new();
        for (text, piece) in [&first].into_iter().chain(&second).enumerate() {
            of_texts.extend(piece.offsets().map(|bytes| Some(Offset { text, bytes: bytes? })));
        }
        let mut second = second.map(|piece| piece.encoding);
        if let Some(second) = &mut second {
            second.set_type_ids(vec![1; second.len()]);
        }
        let encoding = self.inner.post_process(first.encoding, second, true).map_err(failure)?;

        let mut of_texts = of_texts.into_iter();
        let mut offsets = Vec::with_capacity(encoding.len());
        for &is_added in encoding.get_special_tokens_mask() {
            offsets.push(if is_added == 0 { of_texts.next().flatten() } else { None });
        }
        Ok(Row { encoding, offsets })
    }

    fn row(&self, first: &str, second: Option<&str>, limit: Limit) -> Result<Row> {
        let Batching { truncation_side: direction, context, ref prompt, .. } = self.batching;
        let mut first = self.piece(prompt, first)?;
        let mut second = second.map(|text| self.piece("", text)).transpose()?;
        let specials = self.special_tokens(second.is_some());
        let tokens =
            specials + first.encoding.len() + second.as_ref().map_or(0, |piece| piece.encoding.len());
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
                let whole_second = second.as_mut().map(|piece| std::mem::take(&mut piece.encoding));
                let (kept, kept_second) =
                    truncate_encodings(first.encoding, whole_second, &to).map_err(failure)?;
                first.encoding = kept;
                // The crate keeps what it has cut off, and would frame each pair of such pieces.
                first.encoding.take_overflowing();
                if let (Some(second), Some(kept)) = (&mut second, kept_second) {
                    second.encoding = kept;
                    second.encoding.take_overflowing();
                }
            }
            Limit::AtMost(context) | Limit::TruncateTo(context) => {
                return Err(Error::text_too_long(tokens, context));
            }
        }
        self.framed(first, second)
    }
}
