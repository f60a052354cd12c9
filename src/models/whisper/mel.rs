//! Whisper's log-mel spectrogram. Its Fourier transform is a matrix product, and so runs on any device.

use std::f64::consts::{LN_10, TAU};

use super::{SAMPLE_RATE, Spectrograms};
use crate::memory::try_zeros;
use crate::models::dims::{Bands, Batch, Frames};
use crate::prelude::*;

dim!(Samples, Bins);

type Levels = Tensor<shape![Batch, Frames, Bands]>;

const WINDOW: usize = 400;
pub(super) const HOP: usize = 160;
const BINS: usize = WINDOW / 2 + 1;

fn matrix<R: Dim, C: Dim>([rows, cols]: [usize; 2], value: impl Fn(f64, f64) -> f64) -> Tensor<shape![R, C]> {
    let values = (0..rows * cols).map(|at| value((at / cols) as f64, (at % cols) as f64) as f32);
    Tensor::on_any_device(values.collect(), [rows, cols]).expect("there is a value for each")
}

/// Slaney's scale: linear up to 1 kHz, which is 15, and from there on logarithmic.
fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel * 200.0 / 3.0 } else { 1000.0 * libm::pow(6.4, (mel - 15.0) / 27.0) }
}

/// Triangles of equal area, evenly spaced on that scale.
fn filters(bands: usize) -> Tensor<shape![Bins, Bands]> {
    let highest = 15.0 + 27.0 * libm::log(f64::from(SAMPLE_RATE) / 2000.0) / libm::log(6.4);
    let corners: Vec<f64> =
        (0..bands + 2).map(|at| hertz(at as f64 * highest / (bands + 1) as f64)).collect();
    matrix([BINS, bands], |bin, band| {
        let frequency = bin * f64::from(SAMPLE_RATE) / WINDOW as f64;
        let [low, middle, high] = [0, 1, 2].map(|corner| corners[band as usize + corner]);
        let height = ((frequency - low) / (middle - low)).min((high - frequency) / (high - middle));
        height.max(0.0) * 2.0 / (high - low)
    })
}

/// The frames of a clip, which is filled up with silence to at least `window` of them.
fn frames_of(clip: &[f32], window: usize) -> usize {
    window.max(clip.len() / HOP)
}

/// The logarithm of the power in each band, for `window` frames of each clip from the frame `start` on. The frames past a
/// clip's last are silent.
fn levels(clips: &[&[f32]], start: usize, window: usize, bands: usize) -> Result<Levels> {
    let mut stretches = try_zeros::<f32>(clips.len().saturating_mul(window * WINDOW))?;
    for (clip, stretches) in clips.iter().zip(stretches.chunks_mut(window * WINDOW)) {
        let last = clip.len().max(window * HOP) - 1;
        for (frame, stretch) in (start..frames_of(clip, window)).zip(stretches.chunks_mut(WINDOW)) {
            for (at, sample) in stretch.iter_mut().enumerate() {
                // A stretch is centered on its frame, and the ends are mirrored.
                let position = (frame * HOP + at).abs_diff(WINDOW / 2);
                *sample = clip.get(position.min((2 * last).saturating_sub(position))).copied().unwrap_or(0.0);
            }
        }
    }
    let stretches: Tensor<shape![Batch, Frames, Samples]> =
        Tensor::on_any_device(stretches, [clips.len(), window, WINDOW])?;
    let [real, imaginary] = [libm::cos, libm::sin].map(|wave| {
        let hann = |at: f64| 0.5 - 0.5 * libm::cos(TAU * at / WINDOW as f64);
        stretches.matmul(&matrix::<Samples, Bins>([WINDOW, BINS], |at, bin| {
            hann(at) * wave(TAU * at * bin / WINDOW as f64)
        }))
    });
    let power = (real.square() + imaginary.square()).matmul(&filters(bands));
    Ok(power.clamp(1e-10, f32::INFINITY).log() / LN_10 as f32)
}

/// From about -1 to 1, with nothing more than 80 dB below the clip's peak.
fn normalized(levels: &Levels, peaks: &Tensor<shape![Batch]>) -> Spectrograms {
    let floor = peaks.unsqueeze::<1>().unsqueeze::<2>() - 8.0;
    ((levels.maximum(floor) + 4.0) / 4.0).transpose::<1, 2>()
}

/// Each clip is filled up with silence to `frames`, and none is longer.
pub(super) fn log_mel(clips: &[&[f32]], frames: usize, bands: usize) -> Result<Spectrograms> {
    let levels = levels(clips, 0, frames, bands)?;
    Ok(normalized(&levels, &levels.max::<2>().max::<1>()))
}

/// The spectrogram of a recording of any length. Only a window of it is in memory at a time.
pub(super) struct LogMel<'a> {
    samples: &'a [f32],
    window: usize,
    bands: usize,
    /// The highest level of the whole recording.
    peak: f32,
}

impl<'a> LogMel<'a> {
    /// For windows of `window` frames.
    pub fn of(samples: &'a [f32], window: usize, bands: usize) -> Result<Self> {
        let mut peak = f32::NEG_INFINITY;
        for start in (0..frames_of(samples, window)).step_by(window) {
            peak = peak.max(levels(&[samples], start, window, bands)?.max_all().item()?);
        }
        Ok(Self { samples, window, bands, peak })
    }

    /// They are at least one window.
    pub fn frames(&self) -> usize {
        frames_of(self.samples, self.window)
    }

    /// The window from the frame `start` on. As in transformers, it has zeros past the last frame.
    pub fn window(&self, start: usize) -> Result<Spectrograms> {
        let peaks = Tensor::on_any_device(vec![self.peak], [1])?;
        let is_there = (start..start + self.window).map(|frame| frame < self.frames()).collect();
        let is_there: Tensor<shape![Frames], bool> = Tensor::on_any_device(is_there, [self.window])?;
        Ok(is_there
            .select(normalized(&levels(&[self.samples], start, self.window, self.bands)?, &peaks), 0.0))
    }
}
