//! BERT's tokenizer from a `vocab.txt`, which is all that older models have, and its settings.

use std::path::Path;

use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NormalizerWrapper};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Tokenizer, decoders};

use super::{declared, failure, read};
use crate::error::{Error, Result};
use crate::models::ModelFiles;

const SPECIALS: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
/// Others have such a file too, and split a text in their own ways.
const CLASSES: [&str; 4] =
    ["BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "MobileBertTokenizer"];

pub(super) fn tokenizer(path: &Path, files: &ModelFiles) -> Result<Tokenizer> {
    let class: Option<String> = declared::settings(files)?.get("tokenizer_class")?;
    if let Some(class) = class.filter(|class| !CLASSES.contains(&class.trim_end_matches("Fast"))) {
        return Err(files.error(format!("it has no tokenizer.json, and a `{class}` is not implemented")));
    }
    let vocabulary: tokenizers::models::bpe::Vocab =
        read(path)?.lines().map(str::to_owned).zip(0..).collect();
    let special = |token: &str| match vocabulary.get(token) {
        Some(&id) => Ok((token.to_owned(), id)),
        None => Err(Error::file(path, format!("it has no token {token}"))),
    };
    let frame = BertProcessing::new(special("[SEP]")?, special("[CLS]")?);
    let specials: Vec<_> = SPECIALS.into_iter().filter(|token| special(token).is_ok()).collect();
    let mut tokenizer = Tokenizer::new(WordPiece::builder().vocab(vocabulary).build().map_err(failure)?);
    tokenizer.with_normalizer(Some(BertNormalizer::default())).map_err(failure)?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(frame));
    tokenizer.with_decoder(Some(decoders::wordpiece::WordPiece::default()));
    tokenizer
        .add_special_tokens(specials.into_iter().map(|token| AddedToken::from(token, true)))
        .map_err(failure)?;
    Ok(tokenizer)
}

/// As in transformers, what `tokenizer_config.json` says of BERT's normalizer comes before `tokenizer.json`.
pub(super) fn configure(tokenizer: &mut Tokenizer, files: &ModelFiles) -> Result<()> {
    let Some(&NormalizerWrapper::BertNormalizer(stored)) = tokenizer.get_normalizer() else { return Ok(()) };
    let config = declared::settings(files)?;
    let normalizer = BertNormalizer::new(
        stored.clean_text,
        config.get("tokenize_chinese_chars")?.unwrap_or(stored.handle_chinese_chars),
        config.get("strip_accents")?.or(stored.strip_accents),
        config.get("do_lower_case")?.unwrap_or(stored.lowercase),
    );
    tokenizer.with_normalizer(Some(normalizer)).map(drop).map_err(failure)
}
