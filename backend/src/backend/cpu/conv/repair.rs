//! Computes again, as plain sums, the results of Winograd's method that are not finite.
//!
//! Its transforms mix a whole tile, so one NaN, infinity or overflow spoils results whose windows do not hold it. A result that
//! is finite has met none, and keeps its bits.

use std::ops::Range;

use super::route::Problem;
use super::winograd::Tiling;
use super::{Operands, OutputTile};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::operands::{Ahead, Matrix, Product, Sliced};
use crate::backend::cpu::scratch::{Scratch, padded};

const TAPS: usize = 9;
/// The pixels that are multiplied at once.
const BLOCK: usize = 48;

/// Up to `BLOCK` pixels.
struct Block {
    pixels: [usize; BLOCK],
    len: usize,
}

impl Block {
    /// The next ones of `pixels`, if there are any.
    fn take(pixels: &mut impl Iterator<Item = usize>) -> Option<Self> {
        let mut block = Self { pixels: [0; BLOCK], len: 0 };
        for pixel in pixels.take(BLOCK) {
            block.pixels[block.len] = pixel;
            block.len += 1;
        }
        (block.len > 0).then_some(block)
    }

    fn pixels(&self) -> &[usize] {
        &self.pixels[..self.len]
    }
}

/// Copies the `channels` of the source that `tap` covers at each pixel of `block` into `rows`, with zeros for the padding.
unsafe fn gather(
    tiling: &Tiling,
    source: Matrix<f32>,
    channels: usize,
    block: &Block,
    tap: usize,
    rows: Matrix<f32>,
) {
    for (row, &pixel) in block.pixels().iter().enumerate() {
        match tiling.source_pixel(pixel, tap) {
            Some(covered) => rows.at(row, 0).copy_from_nonoverlapping(source.at(covered, 0), channels),
            None => rows.at(row, 0).write_bytes(0, channels),
        }
    }
}

unsafe fn replace_non_finite(to: *mut f32, from: *const f32, len: usize) {
    for at in 0..len {
        if !to.add(at).read().is_finite() {
            to.add(at).write(from.add(at).read());
        }
    }
}

/// Those of the gathered pixels, of one tap's weights, of their products, and of the sums over the taps.
fn forward_lens(problem: &Problem) -> [usize; 4] {
    let panel = problem.kernels.panel;
    [BLOCK * problem.channels, problem.channels * panel, BLOCK * panel, BLOCK * panel]
}

pub(super) fn forward_scratch_bytes(problem: &Problem) -> usize {
    forward_lens(problem).into_iter().map(padded::<f32>).sum()
}

/// For a task of the forward pass or of the input's gradient. `weights` are the tensor's own.
pub(super) unsafe fn forward(
    problem: &Problem,
    tiling: &Tiling,
    operands: &Operands,
    weights: *mut f32,
    place: &OutputTile,
    mut scratch: Scratch,
) {
    let &Problem { channels, kernels, .. } = problem;
    let [rows, panel, products, sums] = forward_lens(problem).map(|len| scratch.take::<f32>(len));
    let rows = Matrix::row_major(rows, channels);
    let [products, sums] = [products, sums].map(|start| Matrix::row_major(start, kernels.panel));
    for cols in chunks(place.cols.clone(), kernels.panel) {
        let target = operands.target.from(0, cols.start);
        let is_spoiled =
            |&pixel: &usize| (0..cols.len()).any(|col| !target.at(pixel, col).read().is_finite());
        let mut spoiled = place.pixels.clone().filter(is_spoiled);
        while let Some(block) = Block::take(&mut spoiled) {
            sums.start.write_bytes(0, block.len * kernels.panel);
            for tap in 0..TAPS {
                gather(tiling, operands.source, channels, &block, tap, rows);
                let of_tap = operands.packing.weights_of_tap(weights, tap).from(0, cols.start);
                (kernels.pack_panels)(of_tap, channels, cols.len(), panel);
                (kernels.multiply)(&Product {
                    a: Sliced::strips_of(rows),
                    b: kernels.packed_panels(panel, channels),
                    c: products,
                    rows: block.len,
                    depth: channels,
                    cols: cols.len(),
                    accumulate: false,
                    ahead: Ahead::NOTHING,
                });
                for (row, &pixel) in block.pixels().iter().enumerate() {
                    // Outside the result's gradient there are no windows, and so no zeros for a weight to spoil.
                    if !operands.packing.is_transposed || tiling.source_pixel(pixel, tap).is_some() {
                        (0..cols.len()).for_each(|col| *sums.at(row, col) += *products.at(row, col));
                    }
                }
            }
            for (row, &pixel) in block.pixels().iter().enumerate() {
                replace_non_finite(target.at(pixel, 0), sums.at(row, 0), cols.len());
            }
        }
    }
}

/// Those of the gathered pixels, of the result's gradient there, and of each tap's sums, for a task of so many channels.
fn weight_grad_lens(problem: &Problem, channels: usize) -> [usize; 3] {
    let panel = problem.kernels.panel;
    [BLOCK * channels, BLOCK * panel, TAPS * channels * panel]
}

pub(super) fn weight_grad_scratch_bytes(problem: &Problem, channels: usize) -> usize {
    weight_grad_lens(problem, channels).into_iter().map(padded::<f32>).sum()
}

/// For a task of the weights' gradient, whose `place` has tiles for pixels.
pub(super) unsafe fn weight_grad(
    problem: &Problem,
    tiling: &Tiling,
    operands: &Operands,
    place: &OutputTile,
    channels: Range<usize>,
    mut scratch: Scratch,
) {
    let kernels = &problem.kernels;
    let [rows, panel, sums] = weight_grad_lens(problem, channels.len()).map(|len| scratch.take::<f32>(len));
    let rows = Matrix::row_major(rows, channels.len());
    let [panel, sums] = [panel, sums].map(|start| Matrix::row_major(start, kernels.panel));
    let source = operands.source.from(0, channels.start);
    // The micro-kernel reads whole vectors.
    panel.start.write_bytes(0, BLOCK * kernels.panel);
    for cols in chunks(place.cols.clone(), kernels.panel) {
        sums.start.write_bytes(0, TAPS * channels.len() * kernels.panel);
        let mut pixels = place.pixels.clone().flat_map(|tile| tiling.pixels_of(tile));
        while let Some(block) = Block::take(&mut pixels) {
            for (row, &pixel) in block.pixels().iter().enumerate() {
                panel.at(row, 0).copy_from_nonoverlapping(operands.target.at(pixel, cols.start), cols.len());
            }
            for tap in 0..TAPS {
                gather(tiling, source, channels.len(), &block, tap, rows);
                (kernels.multiply)(&Product {
                    a: Sliced::strips_of(rows.transposed()),
                    b: kernels.packed_panels(panel.start, block.len),
                    c: sums.from(tap * channels.len(), 0),
                    rows: channels.len(),
                    depth: block.len,
                    cols: cols.len(),
                    accumulate: true,
                    ahead: Ahead::NOTHING,
                });
            }
        }
        let to = operands.packing.panels(operands.packed, 0, cols.start).first;
        for tap in 0..TAPS {
            for (row, channel) in channels.clone().enumerate() {
                let from = sums.at(tap * channels.len() + row, 0);
                replace_non_finite(to.at(tap * problem.channels + channel, 0), from, cols.len());
            }
        }
    }
}
