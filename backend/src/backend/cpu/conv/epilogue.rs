//! The loop that follows a convolution, run on each task's part of the result while that is in cache.

use std::ops::Range;

use super::Cut;
use crate::backend::cpu::loops::{MAX_SUMMED_ROWS, Pass, Tile};
use crate::backend::cpu::scratch::{Parts, Scratch};
use crate::backend::cpu::{Frame, Options};
use crate::ir::plan::{Buffer, Loop};

pub(super) struct Epilogue {
    pass: Pass,
    /// A task's pixels are cut again, so that no running sum of a channel grows too long.
    parts: usize,
}

impl Epilogue {
    pub fn new(
        pass: &Loop,
        channels: usize,
        cut: Cut,
        buffers: &[Buffer],
        options: Options,
        workspace: &mut Parts,
    ) -> Self {
        let parts = if pass.accumulators.is_empty() { 1 } else { cut.most_pixels.div_ceil(MAX_SUMMED_ROWS) };
        Self { pass: Pass::new(pass, channels, cut.blocks * parts, buffers, options, workspace), parts }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.pass.scratch_bytes()
    }

    /// # Safety
    /// See `Frame`. These pixels, which are those of `block`, are complete in `cols`, and no other thread works on them.
    pub unsafe fn run(
        &self,
        frame: &Frame,
        block: usize,
        pixels: Range<usize>,
        cols: Range<usize>,
        scratch: Scratch,
    ) {
        let start = |part: usize| pixels.start + pixels.len() * part / self.parts;
        for part in 0..self.parts {
            let tile = Tile {
                block: block * self.parts + part,
                rows: start(part)..start(part + 1),
                cols: cols.clone(),
            };
            self.pass.run_block(frame, &tile, scratch);
        }
    }

    /// # Safety
    /// See `Frame`. It has run on all blocks.
    pub unsafe fn finish(&self, frame: &Frame) {
        self.pass.accumulators.finish_columns(frame);
    }
}
