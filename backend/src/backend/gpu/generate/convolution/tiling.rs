//! The tile of neighbouring pixels that a thread of a depthwise convolution takes, and which source pixels each tap leads to.
//!
//! The input's gradient is a convolution of the output's gradient. With tiles of whole strides, it too reads the same offsets
//! from every tile's corner. So all passes are straight code, in which overlapping windows share their loads.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::ir::{ConvPass, Sliding};

/// The most pixels of a tile.
const MOST_PIXELS: usize = 16;
/// The longest side of a tile, in steps of the source.
const LONGEST_SIDE: usize = 8;

/// How tiles move along one axis.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    sliding: Sliding,
    is_transposed: bool,
    /// The pixels of a tile.
    pub side: usize,
}

impl Axis {
    pub fn result_size(self) -> usize {
        if self.is_transposed { self.sliding.size } else { self.sliding.windows }
    }

    pub fn source_size(self) -> usize {
        if self.is_transposed { self.sliding.windows } else { self.sliding.size }
    }

    pub fn tiles(self) -> usize {
        self.result_size().div_ceil(self.side)
    }

    /// How far the corner moves in the source from one tile to the next.
    pub fn step(self) -> usize {
        if self.is_transposed { self.side / self.sliding.stride } else { self.side * self.sliding.stride }
    }

    /// From the corner to the source pixel that `tap` joins to the tile's `pixel`, if there is one.
    fn offset(self, pixel: usize, tap: usize) -> Option<isize> {
        let Sliding { stride, padding, dilation, .. } = self.sliding;
        let shift = (tap * dilation) as isize - padding as isize;
        if !self.is_transposed {
            return Some((pixel * stride) as isize + shift);
        }
        let start = pixel as isize - shift;
        (start % stride as isize == 0).then_some(start / stride as isize)
    }

    /// How many source pixels `taps` lead to from the tile.
    fn sources(self, taps: Range<usize>) -> usize {
        let pairs = taps.flat_map(|tap| (0..self.side).map(move |pixel| (pixel, tap)));
        BTreeSet::from_iter(pairs.filter_map(|(pixel, tap)| self.offset(pixel, tap))).len()
    }
}

/// One multiplication: of a tap's weights and a source pixel, for a pixel of the tile.
pub(super) struct Term {
    pub tap: usize,
    pub pixel: usize,
    /// From the corner, along each axis.
    pub source: Vec<isize>,
}

#[derive(Clone)]
pub(super) struct Tiling {
    pub axes: Vec<Axis>,
    /// The taps whose source pixels are in registers together: all, or those along the last axes.
    pub taps_at_once: usize,
}

/// The coordinates of a row-major position.
fn coordinates(mut position: usize, sizes: impl DoubleEndedIterator<Item = usize>) -> Vec<usize> {
    let mut coordinates = Vec::new();
    for size in sizes.rev() {
        coordinates.insert(0, position % size);
        position /= size;
    }
    coordinates
}

impl Tiling {
    /// All that are worth a look.
    pub fn candidates(slidings: &[Sliding], pass: ConvPass) -> Vec<Self> {
        let is_transposed = pass == ConvPass::InputGrad;
        let mut tiles = vec![Vec::new()];
        for &sliding in slidings {
            let unit = if is_transposed { sliding.stride } else { 1 };
            let mut longer = Vec::new();
            for steps in 1..=LONGEST_SIDE {
                let axis = Axis { sliding, is_transposed, side: steps * unit };
                longer.extend(tiles.iter().map(|tile: &Vec<Axis>| [tile, &[axis][..]].concat()));
                if axis.tiles() == 1 {
                    break;
                }
            }
            longer.retain(|tile| tile.iter().map(|axis| axis.side).product::<usize>() <= MOST_PIXELS);
            tiles = longer;
        }
        let mut tilings = Vec::new();
        for first in 0..slidings.len() {
            let taps_at_once = slidings[first..].iter().map(|along| along.kernel).product();
            tilings.extend(tiles.iter().map(|axes| Self { axes: axes.clone(), taps_at_once }));
        }
        tilings
    }

    pub fn pixels(&self) -> usize {
        self.axes.iter().map(|axis| axis.side).product()
    }

    /// In one image.
    pub fn tiles(&self) -> usize {
        self.axes.iter().map(|axis| axis.tiles()).product()
    }

    /// The taps, in the batches that are taken at once.
    pub fn batches(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let taps: usize = self.axes.iter().map(|axis| axis.sliding.kernel).product();
        (0..taps).step_by(self.taps_at_once).map(|first| first..first + self.taps_at_once)
    }

    /// In the order of the taps, so that a sum does not depend on the tile.
    pub fn terms(&self, taps: Range<usize>) -> Vec<Term> {
        let mut terms = Vec::new();
        for tap in taps {
            let of_tap = coordinates(tap, self.axes.iter().map(|axis| axis.sliding.kernel));
            for pixel in 0..self.pixels() {
                let of_pixel = coordinates(pixel, self.axes.iter().map(|axis| axis.side));
                let offsets =
                    self.axes.iter().enumerate().map(|(at, axis)| axis.offset(of_pixel[at], of_tap[at]));
                terms.extend(offsets.collect::<Option<_>>().map(|source| Term { tap, pixel, source }));
            }
        }
        terms
    }

    /// For each batch, how many source pixels it loads.
    pub fn loads(&self) -> Vec<usize> {
        let of_batch = |taps: Range<usize>| {
            let [first, last] = [taps.start, taps.end - 1]
                .map(|tap| coordinates(tap, self.axes.iter().map(|axis| axis.sliding.kernel)));
            self.axes.iter().enumerate().map(|(at, axis)| axis.sources(first[at]..last[at] + 1)).product()
        };
        self.batches().map(of_batch).collect()
    }

    /// How many source pixels of a tile are not in the L1 cache. A block takes neighbours along the last axis, which share theirs.
    pub fn cache_misses(&self) -> usize {
        let all = |axis: &Axis| axis.sources(0..axis.sliding.kernel);
        let (last, others) = self.axes.split_last().expect("an axis");
        others.iter().map(all).product::<usize>() * all(last).min(last.step())
    }
}
