//! A WAV file as Whisper's samples.

use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use hound::{SampleFormat, WavReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use super::SAMPLE_RATE;
use crate::backend::{Bytes, check_room, try_with_capacity};
use crate::error::{Error, Result};

const RATES: RangeInclusive<u32> = 4_000..=768_000;

/// The mean of its channels from -1 to 1, at [`SAMPLE_RATE`]. It reads integers of 8 to 32 bits and floats of 32, at
/// 4 to 768 kHz.
///
/// A file that was written to a pipe or broken off has a wrong length in its header, and gives the samples that are there.
///
/// # Errors
/// If it is no such file.
pub fn read_wav(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let path = path.as_ref();
    let unreadable = |error| match error {
        hound::Error::Unsupported => {
            Error::file(path, "its samples are compressed or of 64 bits; convert it to 16-bit PCM")
        }
        error => Error::file(path, format!("it cannot be read as a WAV file: {error}")),
    };
    let file = Bytes::of_file(path).map_err(Error::io("read", path))?;
    let (header, rest) = mended(&file).unwrap_or((Vec::new(), &file));
    let mut reader = WavReader::new(header.chain(rest)).map_err(unreadable)?;
    let spec = reader.spec();
    if !RATES.contains(&spec.sample_rate) {
        return Err(Error::file(
            path,
            format!("its rate of {} Hz is not from 4,000 to 768,000", spec.sample_rate),
        ));
    }
    let channels = usize::from(spec.channels);
    let mut mono = try_with_capacity((reader.duration() as usize).min(file.len() / channels))?;
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Box<dyn Iterator<Item = hound::Result<f32>>> = match spec.sample_format {
        SampleFormat::Float => Box::new(reader.samples()),
        SampleFormat::Int => Box::new(reader.samples::<i32>().map(|sample| Ok(sample? as f32 / full_scale))),
    };
    let mut sum = 0.0;
    for (count, sample) in (1usize..).zip(samples) {
        sum += sample.map_err(unreadable)?;
        if count.is_multiple_of(channels) {
            mono.push(std::mem::take(&mut sum) / channels as f32);
        }
    }
    if spec.sample_rate == SAMPLE_RATE || mono.is_empty() {
        return Ok(mono);
    }
    check_room(size_of_val(&mono[..]) / spec.sample_rate as usize * SAMPLE_RATE as usize)?;
    resampled(&mono, spec.sample_rate)
        .map_err(|error| Error::file(path, format!("it cannot be resampled: {error}")))
}

/// A header that `hound` reads rightly, and the samples. It has no other chunks, and the length that the samples do have.
fn mended(file: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    const EXTENSIBLE: [u8; 2] = [0xfe, 0xff];
    let number = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let (mut chunk, mut format) = (12usize, Vec::new());
    while !file.get(chunk..)?.starts_with(b"data") {
        let next = chunk.checked_add(8 + number(chunk + 4)?.next_multiple_of(2))?;
        if file[chunk..].starts_with(b"fmt ") {
            format = file.get(chunk..next)?.to_vec();
        }
        chunk = next;
    }
    let frame_bytes = usize::from(u16::from_le_bytes(*format.get(20..)?.first_chunk()?));
    // Samples with fewer valid bits than room have them at the top, so they can be read as if all were valid.
    if format[8..10] == EXTENSIBLE {
        format.get_mut(26..28)?.fill(0);
    }
    let (claimed, samples) = (number(chunk + 4)?, &file[chunk + 8..]);
    // A recorder writes both lengths when it has finished.
    let is_unfinished = claimed == 0 && number(4)? + 8 < file.len();
    let len = if is_unfinished { samples.len() } else { claimed.min(samples.len()) };
    let len = u32::try_from(len - len.checked_rem(frame_bytes)?).ok()?;
    Some(([&file[..12], &format, b"data", &len.to_le_bytes()].concat(), samples))
}

fn resampled(samples: &[f32], rate: u32) -> Result<Vec<f32>, Box<dyn std::error::Error>> {
    let mut resampler = Fft::<f32>::new(rate as usize, SAMPLE_RATE as usize, 1024, 1, FixedSync::Input)?;
    Ok(resampler
        .process_all(&InterleavedSlice::new(samples, 1, samples.len())?, samples.len(), None)?
        .take_data())
}
