//! BERT's vocabulary from a `vocab.txt`, which is all that older models have.

use tokenizers::Tokenizer;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;

use super::class::Class;
use super::declared::Table;
use super::{failure, read};
use crate::error::{Error, Result};
use crate::io::InputFile;
use crate::models::ModelFiles;

/// Without any steps, which are those of [`Class::Bert`].
pub(super) fn tokenizer(file: &InputFile, files: &ModelFiles, settings: &Table) -> Result<Tokenizer> {
    // Others have such a file too, and split a text in their own ways.
    if let Some(class) = Class::declared(files, settings)?.filter(|class| Class::named(class) != Class::Bert)
    {
        return Err(Error::unsupported(
            files.error(format!("it has no tokenizer.json, and a `{class}` is not implemented")),
        ));
    }
    let vocabulary: Vocab = read(file)?.lines().map(str::to_owned).zip(0..).collect();
    for (role, usual) in [("cls_token", "[CLS]"), ("sep_token", "[SEP]")] {
        let token = settings.token(role)?.unwrap_or_else(|| usual.to_owned());
        if !vocabulary.contains_key(&token) {
            return Err(Error::file(file.path(), format!("it has no token {token}")));
        }
    }
    let unknown = settings.token("unk_token")?.unwrap_or_else(|| "[UNK]".to_owned());
    Ok(Tokenizer::new(WordPiece::builder().vocab(vocabulary).unk_token(unknown).build().map_err(failure)?))
}
