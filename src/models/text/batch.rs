//! Texts and pairs of texts as an encoder's input.

use rayon::prelude::*;
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{Encoding, PostProcessor, TruncationParams};

use super::{ROOM_TO_ENCODE, Tokenizer, failure};
use crate::backend::check_room;
use crate::error::{Error, Result};
use crate::models::encoder::batch::padded;
use crate::models::encoder::{Limit, TextBatch};

impl Tokenizer {
    /// The texts with the special tokens that the model expects around each, padded to one length.
    ///
    /// # Errors
    /// If one is too long and may not be truncated, or as for [`encode`](Self::encode).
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
        let type_ids: Vec<&[u32]> = rows.iter().map(Encoding::get_type_ids).collect();
        Ok(TextBatch { type_ids: padded(&type_ids, 0)?, ..TextBatch::from_tokens(&tokens, self.padding)? })
    }

    fn row(&self, first: &str, second: Option<&str>, limit: Limit) -> Result<Encoding> {
        let encode = |text: &str| {
            check_room(text.len().saturating_mul(ROOM_TO_ENCODE))?;
            self.inner.encode_fast(text, false).map_err(failure)
        };
        let (mut first, mut second) = (encode(first)?, second.map(encode).transpose()?);
        second.iter_mut().for_each(|second| second.set_type_ids(vec![1; second.len()]));
        let specials =
            self.inner.get_post_processor().map_or(0, |frame| frame.added_tokens(second.is_some()));
        let tokens = specials + first.len() + second.as_ref().map_or(0, Encoding::len);
        match limit {
            Limit::AtMost(most) | Limit::TruncateTo(most) if tokens <= most => {}
            Limit::TruncateTo(most) if specials < most => {
                let to = TruncationParams { max_length: most - specials, ..TruncationParams::default() };
                (first, second) = truncate_encodings(first, second, &to).map_err(failure)?;
                // The crate keeps what it has cut off, and would frame each pair of such pieces.
                [&mut first].into_iter().chain(&mut second).for_each(|kept| drop(kept.take_overflowing()));
            }
            Limit::AtMost(context) | Limit::TruncateTo(context) => {
                return Err(Error::TextTooLong { tokens, context });
            }
        }
        self.inner.post_process(first, second, true).map_err(failure)
    }
}
