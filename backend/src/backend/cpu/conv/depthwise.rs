//! Convolutions with a group for each channel. They are bound by memory, and run along the channels of each pixel.
//!
//! So do those with a few channels in each group, where a product for each would leave most of a vector empty. Under
//! `GROUPED`, each tap takes a turn for each member of a group, whose value is broadcast to the group's lanes.

#![allow(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]

use super::route::Problem;
use super::{Cut, Operands, OutputTile};
use crate::backend::cpu::chunk::{chunks, even_size};
use crate::backend::cpu::operands::Matrix;
use crate::backend::cpu::scratch::{Scratch, padded};
use crate::backend::cpu::simd::{Simd, for_each_vector, with_simd};
use crate::backend::cpu::window_walk::{Tap, WindowWalk};

/// What one of its multiply-adds costs, in those of a matrix product.
pub(super) const COST: usize = 4;
/// The most elements of a task's result, which then stay in cache for the epilogue.
const TASK_ELEMENTS: usize = 1 << 15;
/// For the weights' gradient: the pixels that are summed in registers, which stay in the first-level cache meanwhile.
const SUMMED_PIXELS: usize = 16;

pub(super) fn scratch_bytes(problem: &Problem) -> usize {
    padded::<Tap>(problem.taps)
}

pub(super) fn cut(problem: &Problem) -> Cut {
    let most = problem.pixels.div_ceil(problem.tasks(COST)).min(TASK_ELEMENTS.div_ceil(problem.cols));
    // In whole lines where they fit, which have the longest runs.
    let along = &problem.walks[0].axes[2];
    let line = along.len * along.target_step;
    let most_pixels = even_size(problem.pixels, most, if line <= 2 * most { line } else { 1 });
    Cut { blocks: problem.pixels.div_ceil(most_pixels), most_pixels, cols: problem.cols }
}

pub(super) unsafe fn forward(
    problem: &Problem,
    operands: &Operands,
    place: &OutputTile,
    mut scratch: Scratch,
) {
    let room = scratch.take(problem.taps);
    for walk in &problem.walks {
        match problem.channels {
            1 => with_simd!(problem.isa, S => convolve::<S, false>(walk, 1, operands, place, room)),
            members => {
                with_simd!(problem.isa, S => convolve::<S, true>(walk, members, operands, place, room))
            }
        }
    }
}

/// Every `step`-th row from the row `first` on.
#[inline(always)]
fn every(matrix: Matrix<f32>, first: usize, step: usize) -> Matrix<f32> {
    Matrix::row_major(matrix.at(first, 0), matrix.row_stride as usize * step)
}

unsafe fn convolve<S: Simd<Real = f32>, const GROUPED: bool>(
    walk: &WindowWalk,
    members: usize,
    operands: &Operands,
    place: &OutputTile,
    room: *mut Tap,
) {
    let along = &walk.axes[2];
    let weights = operands.packing.panels(operands.packed, 0, 0).first;
    let channels = place.cols.len();
    S::enable(
        #[inline(always)]
        || {
            walk.for_each_run_with_taps(
                walk.part(&place.pixels),
                room,
                #[inline(always)]
                |run, taps| {
                    let mut step = 0;
                    while step < run.len {
                        let window = Windows::<GROUPED> {
                            members,
                            source: operands.source.from(step * along.stride, 0),
                            stride: along.stride,
                            target: every(
                                operands.target,
                                run.target + step * along.target_step,
                                along.target_step,
                            ),
                            weights,
                            taps,
                        };
                        step += match run.len - step {
                            8.. => window.convolve::<S, 8>(channels),
                            4.. => window.convolve::<S, 4>(channels),
                            _ => window.convolve::<S, 1>(channels),
                        };
                    }
                },
            );
        },
    );
}

/// Neighbouring windows with the same taps. The target has a row for each.
struct Windows<'a, const GROUPED: bool> {
    /// The channels of a group.
    members: usize,
    source: Matrix<f32>,
    stride: usize,
    target: Matrix<f32>,
    /// A row for each member at each position in the kernel.
    weights: Matrix<f32>,
    taps: &'a [Tap],
}

impl<const GROUPED: bool> Windows<'_, GROUPED> {
    #[inline(always)]
    fn members(&self) -> usize {
        if GROUPED { self.members } else { 1 }
    }

    #[inline(always)]
    fn weights(&self, tap: &Tap, member: usize, channel: usize) -> *mut f32 {
        self.weights.at(tap.kernel * self.members() + member, 0).wrapping_add(channel)
    }

    #[inline(always)]
    unsafe fn load<S: Simd<Real = f32>>(&self, from: *const f32, lanes: usize, member: usize) -> S::Vector {
        let values = S::load_first(from, lanes);
        if GROUPED { S::broadcast_in_groups(values, self.members, member) } else { values }
    }

    /// The first `PIXELS`, which share each load of a weight. It returns their number.
    #[inline(always)]
    unsafe fn convolve<S: Simd<Real = f32>, const PIXELS: usize>(&self, channels: usize) -> usize {
        for_each_vector::<S>(
            channels,
            #[inline(always)]
            |channel, lanes| {
                let mut sums = [S::zero(); PIXELS];
                for tap in self.taps {
                    let pixels = every(self.source, tap.source, self.stride);
                    for member in 0..self.members() {
                        let weight = S::load(self.weights(tap, member, channel));
                        for pixel in 0..PIXELS {
                            let value = self.load::<S>(pixels.at(pixel, channel), lanes, member);
                            sums[pixel] = S::mul_add(value, weight, sums[pixel]);
                        }
                    }
                }
                for pixel in 0..PIXELS {
                    S::store_first(self.target.at(pixel, channel), sums[pixel], lanes);
                }
            },
        );
        PIXELS
    }

    /// Adds to the weights' rows of each of `N` taps its products with the first `pixels` rows of the target.
    #[inline(always)]
    unsafe fn correlate<S: Simd<Real = f32>, const N: usize>(
        &self,
        taps: &[Tap; N],
        pixels: usize,
        channel: usize,
        lanes: usize,
    ) {
        for member in 0..self.members() {
            let mut sums = [S::zero(); N];
            for pixel in 0..pixels {
                let gradient = S::load_first(self.target.at(pixel, channel), lanes);
                for i in 0..N {
                    let from = self.source.at(taps[i].source + pixel * self.stride, 0).add(channel);
                    sums[i] = S::mul_add(self.load::<S>(from, lanes, member), gradient, sums[i]);
                }
            }
            for i in 0..N {
                let total = self.weights(&taps[i], member, channel);
                S::store(total, S::add(S::load(total), sums[i]));
            }
        }
    }
}

/// Writes the sums over `place`'s pixels. The operands' target is the result's gradient, and is only read.
pub(super) unsafe fn weight_grad(
    problem: &Problem,
    operands: &Operands,
    place: &OutputTile,
    mut scratch: Scratch,
) {
    operands.packed.write_bytes(0, operands.packing.len());
    let walk = &problem.walks[0];
    let room = scratch.take(problem.taps);
    match problem.channels {
        1 => with_simd!(problem.isa, S => correlate::<S, false>(walk, 1, operands, place, room)),
        members => with_simd!(problem.isa, S => correlate::<S, true>(walk, members, operands, place, room)),
    }
}

unsafe fn correlate<S: Simd<Real = f32>, const GROUPED: bool>(
    walk: &WindowWalk,
    members: usize,
    operands: &Operands,
    place: &OutputTile,
    room: *mut Tap,
) {
    let stride = walk.axes[2].stride;
    let weights = operands.packing.panels(operands.packed, 0, 0).first;
    S::enable(
        #[inline(always)]
        || {
            walk.for_each_run_with_taps(
                place.pixels.clone(),
                room,
                #[inline(always)]
                |run, taps| {
                    let (nines, rest) = taps.as_chunks::<9>();
                    let (threes, rest) = rest.as_chunks::<3>();
                    for steps in chunks(0..run.len, SUMMED_PIXELS) {
                        let source = operands.source.from(steps.start * stride, 0);
                        let target = every(operands.target, run.target + steps.start, 1);
                        let windows = Windows::<GROUPED> { members, source, stride, target, weights, taps };
                        for_each_vector::<S>(
                            place.cols.len(),
                            #[inline(always)]
                            |channel, lanes| {
                                for taps in nines {
                                    windows.correlate::<S, 9>(taps, steps.len(), channel, lanes);
                                }
                                for taps in threes {
                                    windows.correlate::<S, 3>(taps, steps.len(), channel, lanes);
                                }
                                for &tap in rest {
                                    windows.correlate::<S, 1>(&[tap], steps.len(), channel, lanes);
                                }
                            },
                        );
                    }
                },
            );
        },
    );
}
