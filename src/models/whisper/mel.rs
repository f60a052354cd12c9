//! Whisper's log-mel spectrogram. Its Fourier transform is a matrix product, and so runs on any device.

use std::f64::consts::{LN_10, TAU};

use super::{SAMPLE_RATE, Spectrograms};
use crate::memory::try_zeros;
use crate::models::dims::{Bands, Batch, Frames};
use crate::prelude::*;

dim!(Samples, Bins);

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

/// Each clip is filled up with silence to `frames`, and none is longer.
pub(super) fn log_mel(clips: &[&[f32]], frames: usize, bands: usize) -> Result<Spectrograms> {
    let last = frames * HOP - 1;
    let mut windows = try_zeros::<f32>(clips.len().saturating_mul(frames * WINDOW))?;
    for (number, window) in windows.chunks_mut(WINDOW).enumerate() {
        for (at, sample) in window.iter_mut().enumerate() {
            // A window is centered on its frame, and the ends are mirrored.
            let position = (number % frames * HOP + at).abs_diff(WINDOW / 2);
            *sample = clips[number / frames]
                .get(position.min((2 * last).saturating_sub(position)))
                .copied()
                .unwrap_or(0.0);
        }
    }
    let windows: Tensor<shape![Batch, Frames, Samples]> =
        Tensor::on_any_device(windows, [clips.len(), frames, WINDOW])?;
    let [real, imaginary] = [libm::cos, libm::sin].map(|wave| {
        let hann = |at: f64| 0.5 - 0.5 * libm::cos(TAU * at / WINDOW as f64);
        windows.matmul(&matrix::<Samples, Bins>([WINDOW, BINS], |at, bin| {
            hann(at) * wave(TAU * at * bin / WINDOW as f64)
        }))
    });
    let power = (real.square() + imaginary.square()).matmul(&filters(bands));
    let level = power.clamp(1e-10, f32::INFINITY).log() / LN_10 as f32;
    let floor = level.max::<2>().max::<1>().unsqueeze::<1>().unsqueeze::<2>() - 8.0;
    Ok(((level.maximum(floor) + 4.0) / 4.0).transpose::<1, 2>())
}
