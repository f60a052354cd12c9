//! Resizing and cropping in Pillow's arithmetic, since the models were evaluated on its pixels. The filters of the
//! crate `image` round otherwise, and resize the whole picture, however little of it is kept.

use std::ops::Range;

use crate::error::Result;
use crate::memory::try_zeros;

/// The bits of a weight after its point.
const PRECISION: u32 = 22;

#[derive(Clone, Copy)]
pub(super) enum Filter {
    Bilinear,
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            // Catmull and Rom's spline.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        }
    }
}

/// One pixel of the result, as a weighted sum of the source's from `start` on.
#[derive(Default)]
struct Taps {
    start: usize,
    weights: Vec<i32>,
}

impl Taps {
    /// `scale` is the source's pixels for one of the result.
    fn of(position: f64, scale: f64, source: usize, filter: Filter) -> Self {
        let centre = (position + 0.5) * scale;
        // In shrinking the filter widens, so that every pixel counts.
        let stretch = scale.max(1.0);
        let start = (centre - filter.radius() * stretch + 0.5) as usize;
        let end = ((centre + filter.radius() * stretch + 0.5) as usize).min(source);
        let weights = (start..end).map(|at| filter.weight((at as f64 - centre + 0.5) / stretch));
        let total: f64 = weights.clone().sum();
        let fixed = weights.map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32);
        Self { start, weights: fixed.collect() }
    }
}

/// One axis of a picture that is resized, and of which the middle is kept.
pub(super) struct Axis {
    /// The pixels of the source that count.
    pub needed: Range<usize>,
    /// By how many pixels resizing shortens it.
    shrinkage: f64,
    taps: Vec<Taps>,
}

impl Axis {
    /// From `source` pixels to `resized`, and then to `kept`. If those are more, the rest is black.
    pub fn new(source: usize, resized: f64, kept: usize, rounds_down: bool, filter: Filter) -> Self {
        let margin = (resized - kept as f64) / 2.0;
        let first = if rounds_down {
            margin.floor()
        } else if margin < 0.0 {
            margin.trunc()
        } else {
            margin.round_ties_even()
        };
        let taps_at = |at: usize| match first + at as f64 {
            position if (0.0..resized).contains(&position) => {
                Taps::of(position, source as f64 / resized, source, filter)
            }
            _ => Taps::default(),
        };
        let taps: Vec<Taps> = (0..kept).map(taps_at).collect();
        let used = taps.iter().filter(|taps| !taps.weights.is_empty());
        let start = used.clone().map(|taps| taps.start).min().unwrap_or(0);
        let end = used.map(|taps| taps.start + taps.weights.len()).max().unwrap_or(source);
        Self { needed: start..end, shrinkage: source as f64 - resized, taps }
    }

    /// `[.., needed, inner] -> [.., kept, inner]`.
    fn apply(&self, pixels: &[u8], inner: usize) -> Result<Vec<u8>> {
        let lines = pixels.chunks(self.needed.len() * inner);
        let mut result = try_zeros(lines.len() * self.taps.len() * inner)?;
        for (line, target) in lines.zip(result.chunks_mut(self.taps.len() * inner)) {
            for (taps, target) in self.taps.iter().zip(target.chunks_mut(inner)) {
                let from = &line[taps.start.saturating_sub(self.needed.start) * inner..];
                for (at, value) in target.iter_mut().enumerate() {
                    let terms = from[at..].iter().step_by(inner).zip(&taps.weights);
                    let sum: i32 = terms.map(|(&value, weight)| i32::from(value) * weight).sum();
                    *value = ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8;
                }
            }
        }
        Ok(result)
    }
}

/// From the needed pixels, `[rows, columns, 3]`, to those that are kept.
pub(super) fn resample(pixels: &[u8], rows: &Axis, columns: &Axis) -> Result<Vec<u8>> {
    // Each pass rounds, so their order shows in the result.
    if rows.shrinkage > 0.0 && rows.shrinkage > 2.0 * columns.shrinkage {
        columns.apply(&rows.apply(pixels, 3 * columns.needed.len())?, 3)
    } else {
        rows.apply(&columns.apply(pixels, 3)?, 3 * columns.taps.len())
    }
}
