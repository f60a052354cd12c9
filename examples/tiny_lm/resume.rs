//! The settings that a checkpoint remembers, so that `--resume` alone goes on with the same run.

use std::path::PathBuf;
use std::str::FromStr;

use clap::ArgMatches;
use clap::parser::ValueSource;
use shapewise::prelude::*;

use crate::common::Failure;
use crate::corpus::Corpus;
use crate::options::Options;

/// Under `--resume`, opens the checkpoint and takes from it each setting that `flags` do not give.
pub fn open(options: &mut Options, flags: &ArgMatches) -> Result<Option<Checkpoint>, Failure> {
    fn recall<T: FromStr>(setting: &mut T, noted: Option<&String>) {
        if let Some(value) = noted.and_then(|text| text.parse().ok()) {
            *setting = value;
        }
    }
    let Some(path) = options.checkpoint.as_ref().filter(|_| options.resume) else { return Ok(None) };
    let checkpoint = Checkpoint::open(path)?;
    let is_given = |name: &str| flags.value_source(name) == Some(ValueSource::CommandLine);
    let noted = |name: &str| checkpoint.progress().notes.get(name).filter(|_| !is_given(name));
    recall(&mut options.checkpoint_interval, noted("checkpoint_interval"));
    recall(&mut options.steps, noted("steps"));
    recall(&mut options.batch_size, noted("batch_size"));
    recall(&mut options.learning_rate, noted("learning_rate"));
    recall(&mut options.dropout, noted("dropout"));
    recall(&mut options.seed, noted("seed"));
    options.corpus = options.corpus.take().or(noted("corpus").map(PathBuf::from));
    Ok(Some(checkpoint))
}

/// Writes the settings into `progress`.
pub fn note(options: &Options, corpus: &Corpus, progress: &mut Progress) {
    let mut note = |name: &str, value: String| progress.notes.insert(name.to_owned(), value);
    note("checkpoint_interval", options.checkpoint_interval.to_string());
    note("steps", options.steps.to_string());
    note("batch_size", options.batch_size.to_string());
    note("learning_rate", options.learning_rate.to_string());
    note("dropout", options.dropout.to_string());
    note("seed", options.seed.to_string());
    if let Some(path) = options.corpus.as_ref().and_then(|path| std::path::absolute(path).ok()) {
        note("corpus", path.display().to_string());
    }
    if note("corpus_crc32", corpus.fingerprint()).is_some_and(|earlier| earlier != corpus.fingerprint()) {
        eprintln!("warning: the corpus is not the text that the checkpoint was trained on");
    }
}
