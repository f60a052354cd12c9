//! A file of sound as Whisper's samples.

use std::ops::RangeInclusive;
use std::path::Path;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use super::wav::Wav;
use super::{SAMPLE_RATE, compressed};
use crate::error::{Error, Result};
use crate::io::Bytes;
use crate::memory::{check_room, try_collect};

const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// The mean of a file's channels, at its own rate.
pub(super) struct Recording {
    pub samples: Vec<f32>,
    pub rate: u32,
}

/// The mean of a file's channels from -1 to 1, at [`SAMPLE_RATE`]. It reads WAV, MP3, FLAC and Ogg Vorbis at 4 to 768 kHz,
/// whatever the file is called. A WAV file may have integers, floats, µ-law or A-law, and may be RF64 or big-endian.
///
/// A file that was written to a pipe, broken off or damaged gives the samples that are there.
///
/// # Errors
/// If it is no such file, nothing of it can be decoded, or it is compressed and has more than 2^30 samples.
pub fn read_audio(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let path = path.as_ref();
    samples_of(path, &Bytes::of_file(path).map_err(Error::io("read", path))?)
}

/// As [`read_audio`], for the contents of a file, such as an upload. Errors call it `name`.
///
/// # Errors
/// As for [`read_audio`].
pub fn audio_from_bytes(name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
    samples_of(Path::new(name), bytes)
}

fn samples_of(name: &Path, file: &[u8]) -> Result<Vec<f32>> {
    let Recording { samples, rate } = if Wav::begins(file) {
        let wav = Wav::parse(file)
            .map_err(|problem| Error::file(name, format!("it cannot be read as a WAV file: {problem}")))?;
        Recording { samples: try_collect(wav.mono())?, rate: wav.rate() }
    } else {
        compressed::decode(name, file)?
    };
    if !RATES.contains(&rate) {
        return Err(Error::file(name, format!("its rate of {rate} Hz is not from 4,000 to 768,000")));
    }
    if rate == SAMPLE_RATE || samples.is_empty() {
        return Ok(samples);
    }
    check_room(size_of_val(&samples[..]) / rate as usize * SAMPLE_RATE as usize)?;
    resampled(&samples, rate).map_err(|error| Error::file(name, format!("it cannot be resampled: {error}")))
}

fn resampled(samples: &[f32], rate: u32) -> Result<Vec<f32>, Box<dyn std::error::Error>> {
    let mut resampler = Fft::<f32>::new(rate as usize, SAMPLE_RATE as usize, 1024, 1, FixedSync::Input)?;
    Ok(resampler
        .process_all(&InterleavedSlice::new(samples, 1, samples.len())?, samples.len(), None)?
        .take_data())
}
