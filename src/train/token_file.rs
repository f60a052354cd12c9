//! A stream of tokens as the examples of a language model.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::Dataset;
use super::batches::{check_examples, moved_to};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::io::{TokenReader, TokenType};
use crate::memory::try_with_capacity;
use crate::shape::{Dim, Size, check};
use crate::{Rng, Tensor, shape};

/// A stream of tokens, cut into windows of `L`. A batch of `B` windows comes with its targets, which are one token further on.
///
/// A file may have any size, since only the windows of a batch are read. They are read by position, and not through a memory
/// map, so a file that shrinks meanwhile gives an error and no crash. Cloning it copies no tokens.
///
/// ```
/// # use shapewise::prelude::*;
/// dim!(Batch, Seq);
/// // For a file: `TokenFile::<Batch, Seq>::open("train.bin", Seq::size(4))?`
/// let tokens = TokenFile::<Batch, Seq>::from_tokens(0..100u32, Seq::size(4))?;
/// let (training, validation) = tokens.split(0.1)?;
/// for batch in Batches::new(validation, 8)?.epoch(0) {
///     let (inputs, targets) = batch?;
///     assert_eq!(inputs.to_vec()?, [90, 91, 92, 93, 94, 95, 96, 97]);
///     assert_eq!(targets.to_vec()?, [91, 92, 93, 94, 95, 96, 97, 98]);
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct TokenFile<B, L> {
    windows: Windows,
    marker: PhantomData<fn() -> (B, L)>,
}

impl<B: Dim, L: Dim> TokenFile<B, L> {
    /// Opens an npy file of integers, a `.bin` file with the header of llm.c and modded-nanogpt, or bare u16 tokens as
    /// nanoGPT writes them. Its first bytes tell which.
    ///
    /// # Errors
    /// If it cannot be read, is truncated, has too few tokens for one window, or looks like something else, such as text.
    pub fn open(path: impl AsRef<Path>, length: Size<L>) -> Result<Self> {
        const { check::require([counts_windows(B::SIZE)]) };
        Self::of(Source::of_files(vec![TokenReader::open(path.as_ref(), None)?]), length)
    }

    /// [`open`](Self::open) for several files, which make one stream in the order given. They all stay open.
    ///
    /// # Errors
    /// As for `open`.
    pub fn open_shards(paths: impl IntoIterator<Item: AsRef<Path>>, length: Size<L>) -> Result<Self> {
        const { check::require([counts_windows(B::SIZE)]) };
        let open = |path: &Path| TokenReader::open(path, None);
        let files = paths.into_iter().map(|path| open(path.as_ref())).collect::<Result<_>>()?;
        Self::of(Source::of_files(files), length)
    }

    /// Opens a file that has nothing but tokens of this type.
    ///
    /// # Errors
    /// If it cannot be read, ends inside a token, or has too few for one window.
    pub fn open_raw(path: impl AsRef<Path>, token_type: TokenType, length: Size<L>) -> Result<Self> {
        const { check::require([counts_windows(B::SIZE)]) };
        Self::of(Source::of_files(vec![TokenReader::open(path.as_ref(), Some(token_type))?]), length)
    }

    /// The same windows from tokens in memory, such as a tokenizer's result or the bytes of a text.
    ///
    /// # Errors
    /// If there are too few for one window.
    pub fn from_tokens(tokens: impl IntoIterator<Item: Into<u32>>, length: Size<L>) -> Result<Self> {
        const { check::require([counts_windows(B::SIZE)]) };
        Self::of(Source::Memory(tokens.into_iter().map(Into::into).collect()), length)
    }

    fn of(source: Source, length: Size<L>) -> Result<Self> {
        let length = length.get();
        Error::check_setting("the length of a window", length as f64, length > 0, "at least 1")?;
        let windows = Windows { tokens: 0..source.len(), source: Arc::new(source), length, stride: length };
        Ok(Self { windows: windows.checked("there are")?, marker: PhantomData })
    }

    /// Starts a window at every `stride` tokens, and not where the last one ends. With 1, shuffled batches take their windows
    /// from anywhere, as nanoGPT's do.
    ///
    /// # Errors
    /// If it is 0.
    pub fn stride(mut self, stride: usize) -> Result<Self> {
        Error::check_setting("the stride", stride as f64, stride > 0, "at least 1")?;
        self.windows.stride = stride;
        Ok(self)
    }

    /// The tokens for training, and this share from the end for validation. The two have no token in common.
    ///
    /// # Errors
    /// If the share is not between 0 and 1, or a part has too few tokens for one window.
    pub fn split(self, validation: f64) -> Result<(Self, Self)> {
        let is_share = validation > 0.0 && validation < 1.0;
        Error::check_setting("the share for validation", validation, is_share, "between 0 and 1")?;
        let Range { start, end } = self.windows.tokens;
        let middle = end - ((self.tokens() as f64 * validation).round() as u64).min(self.tokens());
        let part = |tokens, name| {
            let windows = Windows { tokens, ..self.windows.clone() }.checked(name)?;
            Ok::<_, Error>(Self { windows, marker: PhantomData })
        };
        Ok((
            part(start..middle, "the part for training has")?,
            part(middle..end, "the part for validation has")?,
        ))
    }

    /// How many tokens it has. [`count`](Dataset::count) gives the windows.
    pub fn tokens(&self) -> u64 {
        self.windows.len()
    }

    /// The tokens at these positions.
    ///
    /// # Errors
    /// If they reach past the end, or cannot be read.
    pub fn read(&self, positions: Range<u64>) -> Result<Vec<u32>> {
        if positions.start > positions.end || positions.end > self.tokens() {
            let problem = format_args!("cannot read the tokens {positions:?} of {}", self.tokens());
            return Err(Error::invalid_input(problem));
        }
        let count = usize::try_from(positions.end - positions.start).unwrap_or(usize::MAX);
        let mut tokens = try_with_capacity(count)?;
        self.windows.read(positions.start, count, &mut tokens)?;
        Ok(tokens)
    }
}

const fn counts_windows(first_axis: Option<usize>) -> check::Verdict {
    check::unless(
        first_axis.is_none(),
        "the first axis of a `TokenFile` must be a run-time dim, such as `Batch`",
        &[],
    )
}

impl<B: Dim, L: Dim> Dataset for TokenFile<B, L> {
    type Batch = (Tensor<shape![B, L], u32>, Tensor<shape![B, L], u32>);

    fn count(&self) -> Result<usize> {
        Ok(self.windows.count())
    }

    fn batch(&self, examples: &[usize], _: &mut Rng) -> Result<Self::Batch> {
        let (inputs, targets) = self.windows.batch(examples)?;
        let sizes = [examples.len(), self.windows.length];
        Ok((Tensor::from_vec(inputs, sizes)?, Tensor::from_vec(targets, sizes)?))
    }

    fn batch_to_device(&self, batch: Self::Batch, device: Device) -> Result<Self::Batch> {
        moved_to(&batch, device)
    }
}

impl<B, L> fmt::Debug for TokenFile<B, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let windows = &self.windows;
        write!(
            f,
            "TokenFile of {} tokens in {} windows of {}",
            windows.len(),
            windows.count(),
            windows.length
        )
    }
}

/// A [`TokenFile`] without its types.
#[derive(Clone)]
struct Windows {
    source: Arc<Source>,
    /// The part of the source that it has.
    tokens: Range<u64>,
    length: usize,
    stride: usize,
}

impl Windows {
    /// Fails unless there is a window. `subject` begins the message.
    fn checked(self, subject: &str) -> Result<Self> {
        if self.len() <= self.length as u64 {
            let (found, length) = (self.len(), self.length);
            return Err(Error::invalid_input(format_args!(
                "{subject} {found} tokens, which are too few for a window of {length} and the token after it"
            )));
        }
        Ok(self)
    }

    fn len(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    fn count(&self) -> usize {
        let last_start = self.len() - self.length as u64 - 1;
        usize::try_from(last_start / self.stride as u64 + 1).unwrap_or(usize::MAX)
    }

    /// The inputs and the targets.
    fn batch(&self, examples: &[usize]) -> Result<(Vec<u32>, Vec<u32>)> {
        check_examples(examples, self.count())?;
        let mut inputs = try_with_capacity(examples.len().saturating_mul(self.length))?;
        let mut targets = try_with_capacity(examples.len().saturating_mul(self.length))?;
        let mut window = try_with_capacity(self.length + 1)?;
        for &example in examples {
            window.clear();
            self.read(example as u64 * self.stride as u64, self.length + 1, &mut window)?;
            inputs.extend_from_slice(&window[..self.length]);
            targets.extend_from_slice(&window[1..]);
        }
        Ok((inputs, targets))
    }

    fn read(&self, first: u64, count: usize, tokens: &mut Vec<u32>) -> Result<()> {
        self.source.read(self.tokens.start + first, count, tokens)
    }
}

enum Source {
    Memory(Vec<u32>),
    /// Each with the positions that its tokens have in the stream.
    Files(Vec<(Range<u64>, TokenReader)>),
}

impl Source {
    fn of_files(readers: Vec<TokenReader>) -> Self {
        let mut files = Vec::new();
        let mut start = 0;
        for reader in readers {
            let end = start + reader.count();
            files.push((start..end, reader));
            start = end;
        }
        Self::Files(files)
    }

    fn len(&self) -> u64 {
        match self {
            Self::Memory(tokens) => tokens.len() as u64,
            Self::Files(files) => files.last().map_or(0, |(positions, _)| positions.end),
        }
    }

    /// Appends `count` tokens, from the token `first` on.
    fn read(&self, first: u64, count: usize, tokens: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::Memory(all) => tokens.extend_from_slice(&all[first as usize..][..count]),
            Self::Files(files) => {
                let end = first + count as u64;
                let later = &files[files.partition_point(|(positions, _)| positions.end <= first)..];
                for (positions, file) in later.iter().take_while(|(positions, _)| positions.start < end) {
                    let part = first.max(positions.start)..end.min(positions.end);
                    file.read(part.start - positions.start, (part.end - part.start) as usize, tokens)?;
                }
            }
        }
        Ok(())
    }
}
