//! Resizing and cropping in Pillow's arithmetic, since the models were evaluated on its pixels. The filters of the
//! crate `image` round otherwise, and resize the whole picture, however little of it is kept.

use std::ops::Range;

use image::DynamicImage;

use crate::error::Result;
use crate::memory::{check_room, try_with_capacity, try_zeros};

/// The bits of a weight after its point.
const PRECISION: u32 = 22;

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    Bilinear,
    /// Only the pretrained models ask for it.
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
pub(crate) struct Axis {
    /// The pixels of the source that count.
    needed: Range<usize>,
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

    /// Resizes each line. Its first pixel is the first that is needed.
    fn across(&self, source: &Lines) -> Result<Vec<u8>> {
        let mut result = try_with_capacity(source.count * self.taps.len() * 3)?;
        for line in 0..source.count {
            let (pixels, _) = source.line(line).as_chunks::<3>();
            for taps in &self.taps {
                let mut sums = [0; 3];
                for (pixel, weight) in pixels[self.first_of(taps)..].iter().zip(&taps.weights) {
                    add_weighted(&mut sums, pixel, *weight);
                }
                result.extend_from_slice(&sums.map(rounded));
            }
        }
        Ok(result)
    }

    /// Resizes each column. The first line is the first that is needed.
    fn down(&self, source: &Lines) -> Result<Vec<u8>> {
        let mut result = try_with_capacity(self.taps.len() * source.len)?;
        let mut sums = try_zeros(source.len)?;
        for taps in &self.taps {
            sums.fill(0);
            for (line, weight) in (self.first_of(taps)..).zip(&taps.weights) {
                add_weighted(&mut sums, source.line(line), *weight);
            }
            result.extend(sums.iter().map(|&sum| rounded(sum)));
        }
        Ok(result)
    }

    /// Counted among the needed pixels.
    fn first_of(&self, taps: &Taps) -> usize {
        taps.start.saturating_sub(self.needed.start)
    }
}

#[inline(always)]
fn add_weighted(sums: &mut [i32], values: &[u8], weight: i32) {
    for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += i32::from(value) * weight;
    }
}

fn rounded(sum: i32) -> u8 {
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8
}

/// `count` lines of `len` bytes, which begin `stride` apart.
struct Lines<'a> {
    bytes: &'a [u8],
    count: usize,
    len: usize,
    stride: usize,
}

impl<'a> Lines<'a> {
    fn dense(bytes: &'a [u8], count: usize) -> Self {
        let len = bytes.len() / count;
        Self { bytes, count, len, stride: len }
    }

    fn line(&self, number: usize) -> &'a [u8] {
        &self.bytes[number * self.stride..][..self.len]
    }
}

/// The pixels that are kept, as `[rows, columns, 3]`.
pub(crate) fn resample(image: DynamicImage, rows: &Axis, columns: &Axis) -> Result<Vec<u8>> {
    let stride = 3 * image.width() as usize;
    check_room(stride * image.height() as usize)?;
    let pixels = image.into_rgb8().into_raw();
    let bytes = &pixels[rows.needed.start * stride + 3 * columns.needed.start..];
    let needed = Lines { bytes, count: rows.needed.len(), len: 3 * columns.needed.len(), stride };
    // Each pass rounds, so their order shows in the result.
    if rows.shrinkage > 0.0 && rows.shrinkage > 2.0 * columns.shrinkage {
        columns.across(&Lines::dense(&rows.down(&needed)?, rows.taps.len()))
    } else {
        rows.down(&Lines::dense(&columns.across(&needed)?, needed.count))
    }
}

/// The size, in the picture's own proportions, that covers `least`.
pub(crate) fn covering(source: [usize; 2], least: [f64; 2]) -> [f64; 2] {
    let sides = source.map(|side| side as f64);
    // timm rounds down for a square input, and to the nearest for any other.
    if least[0] == least[1] {
        sides.map(|side| (least[0] * side / sides[0].min(sides[1])).floor())
    } else {
        sides.map(|side| (side / (sides[0] / least[0]).min(sides[1] / least[1])).round_ties_even())
    }
}
