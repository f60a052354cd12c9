//! BERT's tokenizer from a `vocab.txt`, which is all that older models have.

use std::path::Path;

use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Tokenizer, decoders};

use super::{declared, failure, read};
use crate::error::{Error, Result};
use crate::models::ModelFiles;

const SPECIALS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

pub(super) fn tokenizer(path: &Path, files: &ModelFiles) -> Result<Tokenizer> {
    let vocabulary: tokenizers::models::bpe::Vocab =
        read(path)?.lines().map(str::to_owned).zip(0..).collect();
    let special = |token: &str| match vocabulary.get(token) {
        Some(&id) => Ok((token.to_owned(), id)),
        None => Err(Error::file(path, format!("it has no token {token}"))),
    };
    let frame = BertProcessing::new(special("[SEP]")?, special("[CLS]")?);
    let specials: Vec<_> = SPECIALS.into_iter().filter(|token| special(token).is_ok()).collect();
    let config = declared::settings(files)?;
    let normalizer = BertNormalizer::new(
        true,
        config.get("tokenize_chinese_chars")?.unwrap_or(true),
        config.get("strip_accents")?,
        config.get("do_lower_case")?.unwrap_or(true),
    );
    let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(vocabulary).build().map_err(failure)?);
    tokenizer.with_normalizer(Some(normalizer)).map_err(failure)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(frame));
    tokenizer.with_decoder(Some(decoders::wordpiece::WordPiece::default()));
    tokenizer
        .add_special_tokens(specials.into_iter().map(|token| AddedToken::from(token, true)))
        .map_err(failure)?;
    Ok(tokenizer)
}
