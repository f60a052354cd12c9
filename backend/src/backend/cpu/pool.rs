//! Pooling and its gradient, along the channels of each pixel.

#![allow(unsafe_op_in_unsafe_fn, reason = "each function passes on the requirement that `Frame` states")]
#![allow(clippy::needless_range_loop, reason = "loops over constants become vectors")]

use std::ops::Range;

use super::chunk::nth_chunk;
use super::operands::Matrix;
use super::scratch::{Need, padded};
use super::window_walk::{Pixels, Tap, WindowWalk};
use super::{Frame, Isa};
use crate::ir::plan::{Call, Routine};
use crate::ir::{Pool, Slidings, winners};

/// The elements of the result that are worth a task of their own.
const TASK: usize = 1 << 14;

/// How a pixel is made of its taps.
#[derive(Clone, Copy)]
enum Rule {
    /// The sum over the window's size, which is also an average's gradient.
    Average,
    Max,
    MaxAndWinners,
    /// The shares of the windows in which it won.
    MaxGradient,
}

/// A `Routine::Pool` or `Routine::PoolGrad`, ready to run.
pub(super) struct Kernel {
    rule: Rule,
    walks: Vec<WindowWalk>,
    taps: usize,
    source: Pixels,
    target: Pixels,
    /// Beside the target, or for a gradient beside the source.
    winners: Option<Pixels>,
    isa: Isa,
}

struct Operands {
    source: Matrix<f32>,
    target: Matrix<f32>,
    winners: Matrix<u32>,
}

impl Kernel {
    pub fn new(call: &Call, pool: Pool, slidings: &Slidings, isa: Isa) -> Self {
        let is_gradient = matches!(call.routine, Routine::PoolGrad(..));
        let batch = call.inputs[0].layout.shape[0];
        let winners = call.inputs.get(1).or(call.outputs.get(1)).map(Pixels::new);
        Self {
            rule: match pool {
                Pool::Average => Rule::Average,
                Pool::Max if is_gradient => Rule::MaxGradient,
                Pool::Max if winners.is_some() => Rule::MaxAndWinners,
                Pool::Max => Rule::Max,
            },
            walks: if is_gradient {
                WindowWalk::backward(batch, slidings)
            } else {
                vec![WindowWalk::forward(batch, slidings)]
            },
            taps: slidings.taps(),
            source: Pixels::new(&call.inputs[0]),
            target: Pixels::new(&call.outputs[0]),
            winners,
            isa,
        }
    }

    fn task_pixels(&self) -> usize {
        TASK.div_ceil(self.target.channels()).max(self.walks.len())
    }

    pub fn scratch(&self) -> Need {
        Need {
            bytes_per_task: padded::<Tap>(self.taps),
            tasks: self.target.count().div_ceil(self.task_pixels()),
        }
    }

    pub unsafe fn run(&self, frame: &Frame) {
        let operands = Operands {
            source: self.source.matrix(frame),
            target: self.target.matrix(frame),
            winners: self.winners.as_ref().unwrap_or(&self.target).matrix(frame),
        };
        frame.scratch.for_each(self.scratch(), |task, mut scratch| {
            let pixels = nth_chunk(task, self.task_pixels(), self.target.count());
            let room = scratch.take(self.taps);
            match self.target.channels() {
                16.. => self.pool::<16>(&operands, pixels, room),
                4.. => self.pool::<4>(&operands, pixels, room),
                _ => self.pool::<1>(&operands, pixels, room),
            }
        });
    }

    /// `LANES` channels at a time. The last of them overlap those before, and only write the same values again.
    unsafe fn pool<const LANES: usize>(&self, operands: &Operands, pixels: Range<usize>, room: *mut Tap) {
        let last = self.target.channels() - LANES;
        self.isa.vectorize(
            #[inline(always)]
            |_| {
                for walk in &self.walks {
                    let along = &walk.axes[2];
                    walk.for_each_run_with_taps(
                        walk.part(&pixels),
                        room,
                        #[inline(always)]
                        |run, taps| {
                            for step in 0..run.len {
                                for vector in 0..=last.div_ceil(LANES) {
                                    let channel = (vector * LANES).min(last);
                                    let source = [step * along.stride, channel];
                                    let target = [run.target + step * along.target_step, channel];
                                    self.window::<LANES>(operands, taps, source, target);
                                }
                            }
                        },
                    );
                }
            },
        );
    }

    /// `source` is the pixel and the channel that the taps count from, and `target` those to write.
    #[inline(always)]
    unsafe fn window<const LANES: usize>(
        &self,
        operands: &Operands,
        taps: &[Tap],
        source: [usize; 2],
        target: [usize; 2],
    ) {
        let values = operands.source.from(source[0], source[1]);
        let mut result = [0.0; LANES];
        match self.rule {
            Rule::Average => {
                for tap in taps {
                    let x = lanes::<f32, LANES>(values, tap);
                    for i in 0..LANES {
                        result[i] += x[i];
                    }
                }
                for i in 0..LANES {
                    result[i] /= self.taps as f32;
                }
            }
            Rule::Max => result = maximum(values, taps),
            Rule::MaxAndWinners => {
                result = maximum(values, taps);
                let mut won = [0u32; LANES];
                for tap in taps {
                    let x = lanes::<f32, LANES>(values, tap);
                    let mark = winners::ONE | 1 << tap.kernel;
                    for i in 0..LANES {
                        won[i] += mark & (all_bits(x[i] == result[i]) | all_bits(x[i].is_nan()));
                    }
                }
                operands.winners.at(target[0], target[1]).cast::<[u32; LANES]>().write(won);
            }
            Rule::MaxGradient => {
                let all_winners = operands.winners.from(source[0], source[1]);
                for tap in taps {
                    let dy = lanes::<f32, LANES>(values, tap);
                    let won = lanes::<u32, LANES>(all_winners, tap);
                    let bit = 1 << tap.kernel;
                    for i in 0..LANES {
                        let share = dy[i] / (won[i] / winners::ONE) as i32 as f32;
                        result[i] += f32::from_bits(share.to_bits() & all_bits(won[i] & bit != 0));
                    }
                }
            }
        }
        operands.target.at(target[0], target[1]).cast::<[f32; LANES]>().write(result);
    }
}

#[inline(always)]
unsafe fn lanes<T: Copy, const LANES: usize>(pixels: Matrix<T>, tap: &Tap) -> [T; LANES] {
    *pixels.at(tap.source, 0).cast()
}

#[inline(always)]
fn all_bits(condition: bool) -> u32 {
    u32::from(condition).wrapping_neg()
}

/// NaN wins.
#[inline(always)]
unsafe fn maximum<const LANES: usize>(values: Matrix<f32>, taps: &[Tap]) -> [f32; LANES] {
    let mut largest = [f32::NEG_INFINITY; LANES];
    for tap in taps {
        let x = lanes::<f32, LANES>(values, tap);
        for i in 0..LANES {
            largest[i] = if (x[i] > largest[i]) | x[i].is_nan() { x[i] } else { largest[i] };
        }
    }
    largest
}
