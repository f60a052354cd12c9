//! The chunks and the samples of a WAV file.
//!
//! `hound` and `symphonia` trust the lengths in the header, which a recorder writes only when it has finished, and read
//! neither RF64 nor big-endian files.

use audio_codec_algorithms::{decode_alaw, decode_ulaw};

/// The name and the length of a chunk.
const HEADER: usize = 8;
/// A program that writes to a pipe states a length from here on.
const UNKNOWN_LENGTH: usize = 0x7fff_0000;
const TOO_SHORT: &str = "it ends before its samples begin";

pub(super) struct Wav<'a> {
    format: Format,
    samples: &'a [u8],
}

impl<'a> Wav<'a> {
    /// Whether `bytes` begin as such a file does.
    pub fn begins(bytes: &[u8]) -> bool {
        matches!(bytes.get(..4), Some(b"RIFF" | b"RF64" | b"BW64" | b"RIFX"))
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        let order = match (bytes.get(..4), bytes.get(8..12)) {
            (Some(b"RIFF" | b"RF64" | b"BW64"), Some(b"WAVE")) => ByteOrder::Little,
            (Some(b"RIFX"), Some(b"WAVE")) => ByteOrder::Big,
            _ => return Err("it does not begin with `RIFF` and `WAVE`; convert it to 16-bit PCM".to_owned()),
        };
        let file = Riff { bytes, order };
        let (mut format, mut long_lengths) = (None, None);
        let mut chunk = file.chunk_at(12).ok_or(TOO_SHORT)?;
        while chunk.name != b"data" {
            let contents = bytes.get(chunk.start..chunk.end).ok_or(TOO_SHORT)?;
            match chunk.name {
                b"fmt " => format = Some(Format::parse(contents, order)?),
                b"ds64" => long_lengths = contents.get(..16),
                _ => {}
            }
            chunk = file.chunk_after(chunk.end).ok_or(TOO_SHORT)?;
        }
        let format = format.ok_or("it has no `fmt` chunk before its samples")?;

        // RF64 has the lengths of the file and of the samples in a chunk of their own.
        let (stated_end, samples_end) = match long_lengths {
            Some(lengths) => (order.end(HEADER, &lengths[..8]), order.end(chunk.start, &lengths[8..])),
            None => (
                Some(order.end(HEADER, &bytes[4..8])).filter(|&end| end < UNKNOWN_LENGTH).unwrap_or(0),
                chunk.end,
            ),
        };
        if file.chunk_after(samples_end).is_some_and(|next| next.name == b"RIFF") {
            return Err("another WAV file follows its samples; join the two with an audio tool".to_owned());
        }
        let end = if file.has_only_tags_from(samples_end, stated_end) { samples_end } else { bytes.len() };
        Ok(Self { format, samples: &bytes[chunk.start..end] })
    }

    pub fn rate(&self) -> u32 {
        self.format.rate
    }

    /// The mean of the channels. A frame that is cut short is left out.
    pub fn mono(&self) -> impl ExactSizeIterator<Item = f32> {
        let Format { channels, sample_bytes, .. } = self.format;
        self.samples.chunks_exact(channels * sample_bytes).map(move |frame| {
            let samples = frame.chunks_exact(sample_bytes).map(|sample| self.format.decode(sample));
            samples.sum::<f32>() / channels as f32
        })
    }
}

#[derive(Clone, Copy)]
enum ByteOrder {
    Little,
    Big,
}

impl ByteOrder {
    /// Of up to 8 bytes.
    fn number(self, bytes: &[u8]) -> u64 {
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        match self {
            Self::Little => bytes.iter().rev().fold(0, append),
            Self::Big => bytes.iter().fold(0, append),
        }
    }

    /// Where something ends that begins at `start` and has this `length`.
    fn end(self, start: usize, length: &[u8]) -> usize {
        start.saturating_add(self.number(length).try_into().unwrap_or(usize::MAX))
    }
}

struct Chunk<'a> {
    name: &'a [u8],
    /// Where its contents begin.
    start: usize,
    /// By its own account, which may be past the end of the file.
    end: usize,
}

struct Riff<'a> {
    bytes: &'a [u8],
    order: ByteOrder,
}

impl<'a> Riff<'a> {
    fn chunk_at(&self, at: usize) -> Option<Chunk<'a>> {
        let (name, length) = self.bytes.get(at..)?.get(..HEADER)?.split_at(4);
        Some(Chunk { name, start: at + HEADER, end: self.order.end(at + HEADER, length) })
    }

    /// A byte of padding should follow an odd length, but some programs write none.
    fn chunk_after(&self, end: usize) -> Option<Chunk<'a>> {
        let is_padded = end % 2 == 1 && !self.bytes.get(end)?.is_ascii_alphabetic();
        self.chunk_at(end + usize::from(is_padded))
    }

    /// Whether the samples end at `end`, as the header says. If a recorder was stopped, more of them follow instead.
    /// `stated_end` is where the header says that the file ends.
    fn has_only_tags_from(&self, end: usize, stated_end: usize) -> bool {
        let Some(rest) = self.bytes.get(end..) else { return false };
        let is_cut_header = rest.len() <= HEADER && end + HEADER <= stated_end;
        if is_cut_header || self.is_trailer(end) {
            return true;
        }
        // Samples can look like the header of a chunk, but hardly like a row of chunks that ends where the file does.
        let mut next = self.chunk_after(end);
        while let Some(chunk) =
            next.filter(|chunk| chunk.name.iter().all(|byte| (b' '..=b'~').contains(byte)))
        {
            if chunk.end <= stated_end || self.is_trailer(chunk.end) {
                return true;
            }
            next = self.chunk_after(chunk.end);
        }
        false
    }

    /// Whether there is nothing from `at` on but padding, or the tags that programs for MP3 files append.
    fn is_trailer(&self, at: usize) -> bool {
        let Some(rest) = self.bytes.get(at..) else { return false };
        let is_tag = |rest: &[u8]| {
            rest.starts_with(b"TAG") && rest.len() == 128
                || matches!(rest, [b'I', b'D', b'3', 2..=4, 0, ..])
                || rest.starts_with(b"APETAGEX")
        };
        let padded = rest.get(at % 2..).unwrap_or_default();
        padded.is_empty() || is_tag(rest) || is_tag(padded)
    }
}

#[derive(Clone, Copy)]
enum Encoding {
    Unsigned8,
    /// Fewer valid bits lie at the top, so they can be read as if all were valid.
    Signed,
    /// As ALSA records them: in the lower three of four bytes.
    Signed24In32,
    Float32,
    Float64,
    ALaw,
    MuLaw,
}

struct Format {
    encoding: Encoding,
    order: ByteOrder,
    channels: usize,
    sample_bytes: usize,
    rate: u32,
}

impl Format {
    fn parse(chunk: &[u8], order: ByteOrder) -> Result<Self, String> {
        const INTEGERS: usize = 1;
        const FLOATS: usize = 3;
        const A_LAW: usize = 6;
        const MU_LAW: usize = 7;
        const EXTENSIBLE: usize = 0xfffe;
        let field = |at: usize, len: usize| match chunk.get(at..at + len) {
            Some(bytes) => Ok(order.number(bytes) as usize),
            None => Err("its `fmt` chunk is too short"),
        };
        let (channels, rate, frame_bytes, bits) = (field(2, 2)?, field(4, 4)?, field(12, 2)?, field(14, 2)?);
        if channels == 0 {
            return Err("it has no channels".to_owned());
        }
        let is_extensible = field(0, 2)? == EXTENSIBLE;
        let tag = field(if is_extensible { 24 } else { 0 }, 2)?;
        let (encoding, sample_bytes) = match (tag, bits) {
            (INTEGERS, 1..=8) => (Encoding::Unsigned8, 1),
            (INTEGERS, 24) if frame_bytes == 4 * channels && is_extensible => (Encoding::Signed, 4),
            (INTEGERS, 24) if frame_bytes == 4 * channels => (Encoding::Signed24In32, 4),
            (INTEGERS, 9..=64) => (Encoding::Signed, bits.div_ceil(8)),
            (FLOATS, 32) => (Encoding::Float32, 4),
            (FLOATS, 64) => (Encoding::Float64, 8),
            (A_LAW, _) => (Encoding::ALaw, 1),
            (MU_LAW, _) => (Encoding::MuLaw, 1),
            (INTEGERS | FLOATS, _) => return Err(format!("samples of {bits} bits are not implemented")),
            _ => return Err(format!("it is compressed with {}; convert it to 16-bit PCM", codec(tag))),
        };
        Ok(Self { encoding, order, channels, sample_bytes, rate: rate as u32 })
    }

    /// From -1 to 1.
    fn decode(&self, sample: &[u8]) -> f32 {
        let number = self.order.number(sample);
        let signed = |bits: usize| (number << (64 - bits)).cast_signed() as f32 / i64::MAX as f32;
        match self.encoding {
            Encoding::Unsigned8 => (f32::from(sample[0]) - 128.0) / 128.0,
            Encoding::Signed => signed(8 * sample.len()),
            Encoding::Signed24In32 => signed(24),
            Encoding::Float32 => f32::from_bits(number as u32),
            Encoding::Float64 => f64::from_bits(number) as f32,
            Encoding::ALaw => f32::from(decode_alaw(sample[0])) / 32_768.0,
            Encoding::MuLaw => f32::from(decode_ulaw(sample[0])) / 32_768.0,
        }
    }
}

fn codec(tag: usize) -> String {
    match tag {
        0x02 => "Microsoft ADPCM".to_owned(),
        0x11 => "IMA ADPCM".to_owned(),
        0x31 => "GSM 6.10".to_owned(),
        0x55 => "MP3".to_owned(),
        _ => format!("the codec {tag:#06x}"),
    }
}
