//! The text to learn from, and batches of it.

use std::path::Path;

use shapewise::prelude::*;

use crate::common::Failure;
use crate::model::{Bytes, CONTEXT};

const MANUAL: &str = concat!(
    include_str!("../../README.md"),
    include_str!("../../docs/shapes.md"),
    include_str!("../../docs/from-pytorch.md"),
    include_str!("../../docs/performance.md"),
    include_str!("../../docs/architecture.md"),
);

/// The held-out tenth must hold one window and the byte that follows it.
const SHORTEST: usize = 10 * (CONTEXT + 1);

pub struct Corpus {
    pub training: Vec<u8>,
    pub validation: Vec<u8>,
}

impl Corpus {
    pub fn read(path: Option<&Path>) -> Result<Self, String> {
        let mut training = match path {
            None => prose(MANUAL).into_bytes(),
            Some(path) => match std::fs::read(path) {
                Ok(text) if text.len() >= SHORTEST => text,
                Ok(text) if text.is_empty() => return Err(format!("the corpus {} is empty", path.display())),
                Ok(text) => {
                    return Err(format!(
                        "the corpus {} is too short: it has {} bytes and needs {SHORTEST}",
                        path.display(),
                        text.len()
                    ));
                }
                Err(error) => return Err(format!("cannot read the corpus {}: {error}", path.display())),
            },
        };
        let validation = training.split_off(training.len() - training.len() / 10);
        Ok(Self { training, validation })
    }

    /// Tells one text from another.
    pub fn fingerprint(&self) -> String {
        format!("{:08x}", crc32fast::hash(&self.training))
    }
}

/// The lines that are plain sentences. In a minute, a model cannot learn to spell both those and code.
fn prose(markdown: &str) -> String {
    let is_prose = |line: &&str| line.len() > 40 && !line.contains(['`', '|', ';', '{', '}', '[']);
    markdown.split_inclusive('\n').filter(is_prose).collect::<String>().replace('*', "")
}

/// This rank's share of `size` random windows of `text`, and the same windows one byte on.
pub fn batch(
    text: &[u8],
    size: usize,
    cluster: &Cluster,
    device: Device,
    rng: &mut Rng,
) -> Result<(Bytes, Bytes), Failure> {
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    let share = cluster.share(size);
    let bytes = share.len().saturating_mul(CONTEXT);
    inputs
        .try_reserve(bytes)
        .and_then(|()| targets.try_reserve(bytes))
        .map_err(|_| format!("a batch of {size} does not fit in memory"))?;
    // Every rank draws them all, so that a batch is the same on any number of ranks.
    for at in 0..size {
        let window = &text[rng.below(text.len() - CONTEXT)..][..=CONTEXT];
        if share.contains(&at) {
            inputs.extend(&window[..CONTEXT]);
            targets.extend(&window[1..]);
        }
    }
    let tensor = |bytes| Tensor::from_vec(bytes, [share.len(), CONTEXT])?.to_device(device);
    Ok((tensor(inputs)?, tensor(targets)?))
}
