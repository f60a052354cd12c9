//! Goes through the pixels of images, and finds the taps of each one's window that lie inside the source.
//!
//! A convolution or a pool is one walk over its result. The gradient of its input is a gather too, with one walk for
//! each phase of the stride: the pixels that the same taps reach. So nothing is ever scattered, or padded in memory.

use std::ops::Range;

use super::Frame;
use super::operands::Matrix;
use crate::ir::plan::Access;
use crate::ir::{Sliding, Slidings};

const AXES: usize = Slidings::MAX_AXES;

/// Images with a contiguous row of channels for each pixel.
pub(super) struct Pixels(Access);

impl Pixels {
    pub fn new(images: &Access) -> Self {
        Self(images.with_layout(images.layout.as_pixels().expect("the compiler has put the channels last")))
    }

    pub fn count(&self) -> usize {
        self.0.layout.shape[0]
    }

    pub fn channels(&self) -> usize {
        self.0.layout.shape[1]
    }

    pub fn matrix<T>(&self, frame: &Frame) -> Matrix<T> {
        let layout = &self.0.layout;
        Matrix::row_major(
            frame.origin::<T>(&self.0).wrapping_offset(layout.offset),
            layout.strides[0] as usize,
        )
    }
}

/// Step `j` of `len` reads the source at `first + j * stride + t * dilation`, for each `t` below `taps`.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub source_size: usize,
    pub len: usize,
    pub taps: usize,
    pub first: isize,
    pub stride: usize,
    pub dilation: usize,
    /// It writes the target at `target_first + j * target_step`.
    target_size: usize,
    target_first: usize,
    pub target_step: usize,
    /// Tap `t` is at `kernel_first + t * kernel_step` in the kernel.
    kernel_size: usize,
    kernel_first: usize,
    kernel_step: isize,
}

impl Axis {
    fn forward(along: Sliding) -> Self {
        Self {
            source_size: along.size,
            len: along.windows,
            taps: along.kernel,
            first: -(along.padding as isize),
            stride: along.stride,
            dilation: along.dilation,
            target_size: along.windows,
            target_first: 0,
            target_step: 1,
            kernel_size: along.kernel,
            kernel_first: 0,
            kernel_step: 1,
        }
    }

    /// For the positions that are `phase` past a multiple of the stride. Earlier windows reach them with later taps.
    fn backward(along: Sliding, phase: usize) -> Self {
        let Sliding { size, kernel, stride, padding, dilation, windows } = along;
        let distance = |tap: usize| (phase + padding) as isize - (tap * dilation) as isize;
        let taps: Vec<usize> =
            (0..kernel).rev().filter(|&tap| distance(tap) % stride as isize == 0).collect();
        let last = taps.first().copied().unwrap_or(0);
        let apart = taps.get(1).map_or(0, |next| last - next);
        Self {
            source_size: windows,
            len: (size - phase).div_ceil(stride),
            taps: taps.len(),
            first: distance(last) / stride as isize,
            stride: 1,
            dilation: (apart * dilation / stride).max(1),
            target_size: size,
            target_first: phase,
            target_step: stride,
            kernel_size: kernel,
            kernel_first: last,
            kernel_step: -(apart as isize),
        }
    }

    #[inline(always)]
    fn position(&self, step: usize) -> isize {
        self.first + (step * self.stride) as isize
    }

    /// The taps of a step that lie inside the source.
    #[inline(always)]
    fn inside(&self, step: usize) -> Range<usize> {
        let before = |end: isize| {
            let distance = (end - self.position(step)).max(0) as usize;
            if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) }.min(self.taps)
        };
        before(0)..before(self.source_size as isize)
    }

    /// The steps that have all their taps inside the source.
    fn interior(&self) -> Range<usize> {
        let before = |end: isize| ((end - self.first).max(0) as usize).div_ceil(self.stride).min(self.len);
        before(0)..before(self.source_size as isize - (self.taps.saturating_sub(1) * self.dilation) as isize)
    }
}

/// A gradient has a walk for each phase, which its plan holds and each task visits. This is enough for strides of 32 x 32.
pub(super) const MAX_PHASES: usize = 1024;

pub(super) struct WindowWalk {
    pub batch: usize,
    /// Images with fewer axes have some of size 1 first.
    pub axes: [Axis; AXES],
    /// Along the last axis.
    interior: Range<usize>,
}

/// Neighbours in a walk, along its last axis, that have the same taps inside the source.
pub(super) struct Run {
    /// The number of its first pixel in the walk.
    pub index: usize,
    pub len: usize,
    /// That pixel in the target, and where its first tap would lie in the source.
    pub target: usize,
    pub source: isize,
    pub inside: [Range<usize>; AXES],
}

/// One that lies inside the source.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    /// The pixel of the source that it reads for the first of a run.
    pub source: usize,
    /// Its row-major position in the kernel.
    pub kernel: usize,
}

fn all_axes(slidings: &Slidings) -> [Sliding; AXES] {
    let mut axes = [Sliding { size: 1, kernel: 1, stride: 1, padding: 0, dilation: 1, windows: 1 }; AXES];
    axes[AXES - slidings.0.len()..].copy_from_slice(&slidings.0);
    axes
}

impl WindowWalk {
    fn new(batch: usize, axes: [Axis; AXES]) -> Self {
        Self { batch, axes, interior: axes[AXES - 1].interior() }
    }

    /// From the input to the result.
    pub fn forward(batch: usize, slidings: &Slidings) -> Self {
        Self::new(batch, all_axes(slidings).map(Axis::forward))
    }

    /// From the result's gradient to the input's. Together they reach each pixel of that once.
    pub fn backward(batch: usize, slidings: &Slidings) -> Vec<Self> {
        let phases =
            |along: Sliding| (0..along.stride.min(along.size)).map(move |phase| Axis::backward(along, phase));
        let [deep, down, across] = all_axes(slidings).map(|along| phases(along).collect::<Vec<_>>());
        let mut walks = Vec::new();
        for &z in &deep {
            for &y in &down {
                walks.extend(across.iter().map(|&x| Self::new(batch, [z, y, x])));
            }
        }
        walks
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// Whether each pixel reads the one of its own number, and no other.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|axis| {
            (axis.taps, axis.first, axis.source_size) == (1, 0, axis.len)
                && (axis.stride == 1 || axis.len == 1)
        })
    }

    /// The coordinates of the tap that is number `tap` in row-major order.
    #[inline(always)]
    pub fn coordinates(&self, tap: usize) -> [usize; AXES] {
        let [_, y, x] = &self.axes;
        [tap / x.taps / y.taps, tap / x.taps % y.taps, tap % x.taps]
    }

    /// How many pixels of the source a tap lies past the first.
    #[inline(always)]
    pub fn distance(&self, tap: [usize; AXES]) -> isize {
        self.axes.iter().zip(tap).fold(0, |outer, (axis, t)| outer * axis.source_size + t * axis.dilation)
            as isize
    }

    #[inline(always)]
    pub fn in_kernel(&self, tap: [usize; AXES]) -> usize {
        let along =
            |axis: &Axis, t: usize| axis.kernel_first.wrapping_add_signed(t as isize * axis.kernel_step);
        self.axes.iter().zip(tap).fold(0, |outer, (axis, t)| outer * axis.kernel_size + along(axis, t))
    }

    /// The numbers in the walk of those of the target's `pixels` that it writes.
    pub fn part(&self, pixels: &Range<usize>) -> Range<usize> {
        self.count_before(pixels.start)..self.count_before(pixels.end)
    }

    fn count_before(&self, mut pixel: usize) -> usize {
        let mut place = [0; AXES];
        for (coordinate, axis) in place.iter_mut().zip(&self.axes).rev() {
            *coordinate = pixel % axis.target_size;
            pixel /= axis.target_size;
        }
        let mut count = pixel;
        // Whether the walk writes this line. If not, the later axes do not matter.
        let mut is_written = true;
        for (coordinate, axis) in place.into_iter().zip(&self.axes) {
            let steps = coordinate.saturating_sub(axis.target_first).div_ceil(axis.target_step);
            count = count * axis.len + if is_written { steps } else { 0 };
            is_written &= coordinate == axis.target_first + steps * axis.target_step;
        }
        count
    }

    /// Cuts the walk's `pixels` into runs.
    #[inline(always)]
    pub fn for_each_run(&self, pixels: Range<usize>, mut visit: impl FnMut(&Run)) {
        let [z, y, x] = &self.axes;
        let mut index = pixels.start;
        let mut step = index % x.len;
        let mut line = [index / x.len / y.len / z.len, index / x.len / y.len % z.len, index / x.len % y.len];
        while index < pixels.end {
            let [image, deep, down] = line;
            let source = (image * z.source_size) as isize + z.position(deep);
            let source = (source * y.source_size as isize + y.position(down)) * x.source_size as isize;
            let target = image * z.target_size + z.target_first + deep * z.target_step;
            let target = (target * y.target_size + y.target_first + down * y.target_step) * x.target_size;
            while step < x.len && index < pixels.end {
                let len = if self.interior.contains(&step) { self.interior.end - step } else { 1 };
                let len = len.min(pixels.end - index);
                visit(&Run {
                    index,
                    len,
                    target: target + x.target_first + step * x.target_step,
                    source: source + x.position(step),
                    inside: [z.inside(deep), y.inside(down), x.inside(step)],
                });
                index += len;
                step += len;
            }
            step = 0;
            line = match (deep + 1 < z.len, down + 1 < y.len) {
                (_, true) => [image, deep, down + 1],
                (true, false) => [image, deep + 1, 0],
                (false, false) => [image + 1, 0, 0],
            };
        }
    }

    /// The same, with a list of each run's taps.
    ///
    /// # Safety
    /// `room` has room for all taps.
    #[inline(always)]
    pub unsafe fn for_each_run_with_taps(
        &self,
        pixels: Range<usize>,
        room: *mut Tap,
        mut visit: impl FnMut(&Run, &[Tap]),
    ) {
        self.for_each_run(
            pixels,
            #[inline(always)]
            |run| {
                let mut count = 0;
                for z in run.inside[0].clone() {
                    for y in run.inside[1].clone() {
                        for x in run.inside[2].clone() {
                            let source = (run.source + self.distance([z, y, x])) as usize;
                            // SAFETY: the caller's.
                            unsafe {
                                room.add(count).write(Tap { source, kernel: self.in_kernel([z, y, x]) })
                            };
                            count += 1;
                        }
                    }
                }
                // SAFETY: so many have just been written.
                visit(run, unsafe { std::slice::from_raw_parts(room, count) });
            },
        );
    }
}
