//! Reads the numbers and strings of a GGUF header in turn.

use crate::io::Parsed;

/// Real headers have up to some 20 MB, nearly all of it the tokenizer.
const MAX_HEADER_BYTES: usize = 256 << 20;

pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    fn require(&self, len: usize) -> Parsed<()> {
        if len > self.bytes.len() - self.position {
            return Err(format!(
                "it is truncated or damaged: its GGUF header claims {len} more bytes at byte {} of {}",
                self.position,
                self.bytes.len()
            ));
        }
        if self.position + len > MAX_HEADER_BYTES {
            return Err(format!(
                "its GGUF header has more than {MAX_HEADER_BYTES} bytes, which is the limit"
            ));
        }
        Ok(())
    }

    pub fn take(&mut self, len: usize) -> Parsed<&'a [u8]> {
        self.require(len)?;
        self.position += len;
        Ok(&self.bytes[self.position - len..self.position])
    }

    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.take(N).map(|bytes| bytes.try_into().expect("there are that many"))
    }

    pub fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A u64. One that no address can count is too large for any later check too.
    pub fn size(&mut self) -> Parsed<usize> {
        self.array().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    /// A number of items, which the rest of the file has room for if each takes `least_bytes`.
    pub fn count(&mut self, least_bytes: usize) -> Parsed<usize> {
        let count = self.size()?;
        self.require(count.saturating_mul(least_bytes)).map(|()| count)
    }

    pub fn string(&mut self) -> Parsed<&'a [u8]> {
        let len = self.size()?;
        self.take(len)
    }
}
