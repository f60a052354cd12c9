//! Files of tokens: bare numbers as nanoGPT writes them, llm.c's with a header, and npy.
//!
//! They are read by position and not mapped. A run reads such a file for days, and if a mapped file shrinks, the system
//! kills the process.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::detect::{self, NPY_MAGIC};
use super::stored::{Stored, check_length};
use super::{Parsed, npy};
use crate::backend::ByteOrder;
use crate::error::{Error, Result};
use crate::ir::DType;

/// llm.c's header is 256 numbers of 4 bytes: a magic number, a version, the number of tokens, and zeros.
const LLM_C_HEADER: usize = 1024;
/// The magic number, the version and the bytes of a token, for GPT-2's tokens and for Llama 3's.
const LLM_C_KINDS: [(u32, u32, usize); 2] = [(20_240_520, 1, 2), (20_240_801, 7, 4)];
/// The most bytes that are read at once.
const CHUNK: usize = 1 << 16;
/// Fewer bytes than this can look like anything.
const ENOUGH_TO_JUDGE: usize = 256;

/// The type of the tokens in a file that has no header. They are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenType {
    /// Each byte is a token, so any text will do.
    U8,
    /// NumPy's `uint16`, as nanoGPT writes it.
    U16,
    /// NumPy's `uint32`, for vocabularies of more than 65,536.
    U32,
}

/// Where a file has its tokens, and in what form.
struct Layout {
    start: u64,
    count: u64,
    width: usize,
    is_signed: bool,
    order: ByteOrder,
}

/// An open file of tokens.
pub(crate) struct TokenReader {
    file: File,
    path: PathBuf,
    layout: Layout,
}

impl TokenReader {
    /// Without `bare`, the file's first bytes tell its format.
    pub fn open(path: &Path, bare: Option<TokenType>) -> Result<Self> {
        let unreadable = Error::io("read", path);
        // Before it is opened, since opening a pipe waits for a writer.
        if !path.metadata().map_err(&unreadable)?.is_file() {
            return Err(Error::file(path, "it is a folder or a pipe, and tokens are read from a file"));
        }
        let file = File::open(path).map_err(&unreadable)?;
        let len = file.metadata().map_err(&unreadable)?.len();
        let mut head = Vec::new();
        (&file).take(npy::LONGEST_HEADER as u64).read_to_end(&mut head).map_err(&unreadable)?;
        let layout = match bare {
            Some(TokenType::U8) => Layout::bare(1, len),
            Some(TokenType::U16) => Layout::bare(2, len),
            Some(TokenType::U32) => Layout::bare(4, len),
            None => Layout::detect(&head, len),
        };
        let layout = layout.map_err(|problem| Error::file(path, problem))?;
        Ok(Self { file, path: path.to_owned(), layout })
    }

    pub fn count(&self) -> u64 {
        self.layout.count
    }

    /// Appends `count` tokens, from the token `first` on.
    pub fn read(&self, first: u64, count: usize, tokens: &mut Vec<u32>) -> Result<()> {
        let width = self.layout.width;
        let mut buffer = vec![0; CHUNK.min(count.saturating_mul(width))];
        for done in (0..count).step_by(CHUNK / width) {
            let bytes = &mut buffer[..(count - done).min(CHUNK / width) * width];
            let position = first + done as u64;
            match read_at(&self.file, bytes, self.layout.start + position * width as u64) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(Error::file(
                        &self.path,
                        "it is truncated: it has shrunk since it was opened",
                    ));
                }
                outcome => outcome.map_err(Error::io("read", &self.path))?,
            }
            self.layout
                .decode(bytes, position, tokens)
                .map_err(|problem| Error::file(&self.path, problem))?;
        }
        Ok(())
    }
}

#[cfg(unix)]
fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    // All threads share a file's position.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    file.read_exact(bytes)
}

impl Layout {
    /// `head` has the first bytes of a file of `len`.
    fn detect(head: &[u8], len: u64) -> Parsed<Self> {
        if head.starts_with(NPY_MAGIC) {
            return Self::npy(head, len);
        }
        for (magic, version, width) in LLM_C_KINDS {
            if head.starts_with(&magic.to_le_bytes()) {
                return Self::llm_c(head, len, version, width);
            }
        }
        refuse_other_than_u16(head)?;
        Self::bare(2, len)
    }

    fn bare(width: usize, len: u64) -> Parsed<Self> {
        if len == 0 {
            return Err("it is empty".to_owned());
        } else if !len.is_multiple_of(width as u64) {
            return Err(format!(
                "it is truncated: its {len} bytes are no whole number of tokens of {width} bytes"
            ));
        }
        Ok(Self { start: 0, count: len / width as u64, width, is_signed: false, order: ByteOrder::Little })
    }

    fn llm_c(head: &[u8], len: u64, version: u32, width: usize) -> Parsed<Self> {
        let header = head.get(..LLM_C_HEADER).ok_or("it is truncated: it ends inside its llm.c header")?;
        let (numbers, _) = header.as_chunks();
        let (found, count) = (u32::from_le_bytes(numbers[1]), u32::from_le_bytes(numbers[2]));
        if found != version {
            return Err(format!("it has version {found} of llm.c's format, and only {version} is known"));
        }
        let start = LLM_C_HEADER as u64;
        check_length((count as usize).saturating_mul(width), saturated(len.saturating_sub(start)))?;
        Ok(Self { start, count: count.into(), width, is_signed: false, order: ByteOrder::Little })
    }

    fn npy(head: &[u8], len: u64) -> Parsed<Self> {
        let header = npy::Header::parse(head)?;
        let (width, is_signed) = match header.stored {
            Stored::As(DType::U8) => (1, false),
            Stored::U16 => (2, false),
            Stored::As(DType::U32) => (4, false),
            Stored::As(DType::U64) => (8, false),
            Stored::I8 => (1, true),
            Stored::I16 => (2, true),
            Stored::As(DType::I32) => (4, true),
            Stored::As(DType::I64) => (8, true),
            _ => return Err("its elements are not integers, so they are no tokens".to_owned()),
        };
        if header.is_column_major && header.shape.iter().filter(|&&size| size > 1).count() > 1 {
            return Err("it is in Fortran order; save `numpy.ascontiguousarray` of it".to_owned());
        }
        header.check(saturated(len))?;
        let count = (header.data_len / width) as u64;
        Ok(Self { start: header.len as u64, count, width, is_signed, order: header.order })
    }

    /// Appends the tokens in `bytes`, the first of which is the file's token number `first`.
    fn decode(&self, bytes: &mut [u8], first: u64, tokens: &mut Vec<u32>) -> Parsed<()> {
        if self.order == ByteOrder::Big {
            bytes.chunks_exact_mut(self.width).for_each(<[u8]>::reverse);
        }
        if self.is_signed || self.width > 4 {
            let is_negative = |token: &[u8]| self.is_signed && token[self.width - 1] >= 0x80;
            let is_large = |token: &[u8]| token.iter().skip(4).any(|&byte| byte != 0);
            let mut all = bytes.chunks_exact(self.width);
            if let Some(at) = all.position(|token| is_negative(token) || is_large(token)) {
                return Err(format!(
                    "its token number {} is negative or does not fit u32",
                    first + at as u64
                ));
            }
        }
        match self.width {
            1 => tokens.extend(bytes.iter().map(|&token| u32::from(token))),
            2 => tokens.extend(bytes.as_chunks().0.iter().map(|&token| u32::from(u16::from_le_bytes(token)))),
            4 => tokens.extend(bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token))),
            _ => tokens.extend(bytes.as_chunks().0.iter().map(|&token| u64::from_le_bytes(token) as u32)),
        }
        Ok(())
    }
}

fn saturated(len: u64) -> usize {
    usize::try_from(len).unwrap_or(usize::MAX)
}

/// Any bytes can be read as u16, so a wrong file would train a model on noise. This refuses the usual ones.
fn refuse_other_than_u16(head: &[u8]) -> Parsed<()> {
    if is_text(head)
        && let Some(mistake) = detect::failed_download(head)
    {
        return Err(mistake.to_owned());
    }
    let looks_like = match head {
        [0x1f, 0x8b, 8, ..] | [b'P', b'K', 3, 4, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            "an archive, which must be unpacked first"
        }
        [b'P', b'A', b'R', b'1', ..] => "a Parquet table",
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => "a safetensors file",
        _ if head.len() < ENOUGH_TO_JUDGE => return Ok(()),
        _ if is_text(head) => "text, whose bytes `TokenType::U8` reads as tokens",
        _ if has_wider_tokens(head) => "tokens of more than 2 bytes, such as `TokenType::U32`",
        _ => return Ok(()),
    };
    Err(format!(
        "it has no header, so it should hold u16 tokens, but it looks like {looks_like}; `TokenFile::open_raw` takes the type"
    ))
}

/// The high bytes of frequent tokens are control characters, which text lacks.
fn is_text(head: &[u8]) -> bool {
    head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

/// Whether every second u16 is tiny, as the high half of a token below 2^19 is, while the others are not.
fn has_wider_tokens(head: &[u8]) -> bool {
    let (words, _) = head.as_chunks();
    let tokens = words.iter().map(|&word| u32::from_le_bytes(word));
    tokens.clone().all(|token| token >> 16 < 8) && tokens.clone().any(|token| token & 0xffff >= 8)
}
