//! A WAV file as Whisper's samples.

use std::ops::RangeInclusive;
use std::path::Path;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use super::SAMPLE_RATE;
use super::wav::Wav;
use crate::error::{Error, Result};
use crate::io::Bytes;
use crate::memory::{check_room, try_with_capacity};

const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// The mean of its channels from -1 to 1, at [`SAMPLE_RATE`]. It reads integers, floats, µ-law and A-law at 4 to 768 kHz,
/// from RF64 and big-endian files too.
///
/// A file that was written to a pipe or broken off has a wrong length in its header, and gives the samples that are there.
///
/// # Errors
/// If it is no such file.
pub fn read_wav(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let path = path.as_ref();
    let file = Bytes::of_file(path).map_err(Error::io("read", path))?;
    let wav = Wav::parse(&file)
        .map_err(|problem| Error::file(path, format!("it cannot be read as a WAV file: {problem}")))?;
    let rate = wav.rate();
    if !RATES.contains(&rate) {
        return Err(Error::file(path, format!("its rate of {rate} Hz is not from 4,000 to 768,000")));
    }
    let mut mono = try_with_capacity(wav.mono().len())?;
    mono.extend(wav.mono());
    if rate == SAMPLE_RATE || mono.is_empty() {
        return Ok(mono);
    }
    check_room(size_of_val(&mono[..]) / rate as usize * SAMPLE_RATE as usize)?;
    resampled(&mono, rate).map_err(|error| Error::file(path, format!("it cannot be resampled: {error}")))
}

fn resampled(samples: &[f32], rate: u32) -> Result<Vec<f32>, Box<dyn std::error::Error>> {
    let mut resampler = Fft::<f32>::new(rate as usize, SAMPLE_RATE as usize, 1024, 1, FixedSync::Input)?;
    Ok(resampler
        .process_all(&InterleavedSlice::new(samples, 1, samples.len())?, samples.len(), None)?
        .take_data())
}
