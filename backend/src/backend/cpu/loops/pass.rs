//! Runs one loop on a tile: points the body at each operand, through a copy where it must.

use std::ops::Range;

use smallvec::SmallVec;

use super::accumulators::Accumulators;
use super::body::Body;
use super::port::Port;
use super::{PIECE, TILE};
use crate::backend::cpu::chunk::chunks;
use crate::backend::cpu::lane::AnyLane;
use crate::backend::cpu::scratch::{Parts, Scratch, padded};
use crate::backend::cpu::signature::{Cursor, Signature};
use crate::backend::cpu::{Frame, InstructionSet, Options};
use crate::ir::DType;
use crate::ir::plan::{Access, Action, Along, Buffer, Home, Loop, Step};

/// Rows shorter than this are slower than copying the operands that ask for them.
const SHORTEST_ROW: usize = 8;

pub(in crate::backend::cpu) struct Tile {
    /// The number of its block of rows, among which column totals are kept apart.
    pub block: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

pub(in crate::backend::cpu) struct Pass {
    pub rows: usize,
    pub cols: usize,
    pub accumulators: Accumulators,
    /// The loads, then the stores.
    ports: Vec<Port>,
    loads: usize,
    scalars: Vec<(usize, DType)>,
    body: Body,
}

/// The longest row along which every operand has one stride.
pub(super) fn best_cols(pass: &Loop, buffers: &[Buffer]) -> usize {
    let gcd = |mut a: usize, mut b: usize| {
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    };
    let in_memory = pass.accesses().filter(|access| buffers[access.buffer].home != Home::Iota);
    let common = in_memory.map(|access| access.layout.coalesced().innermost().0).fold(pass.len, gcd);
    pass.cols.unwrap_or(if common >= SHORTEST_ROW { common } else { pass.len })
}

impl Pass {
    /// `blocks` is the number of blocks that the rows of one column total are cut into.
    pub fn new(
        pass: &Loop,
        cols: usize,
        blocks: usize,
        buffers: &[Buffer],
        options: Options,
        workspace: &mut Parts,
    ) -> Self {
        let loads = pass.loads.len();
        let ports = |takes_bf16: bool| -> Vec<Port> {
            let port = |(at, access): (usize, &Access)| {
                Port::new(access, &buffers[access.buffer], cols, at >= loads, takes_bf16)
            };
            pass.accesses().enumerate().map(port).collect()
        };
        let scalar = |step: &Step| match step.action {
            Action::Scalar(at) => Some((pass.scalars[at], step.dtype)),
            _ => None,
        };
        let signature = |ports: &[Port]| Signature {
            steps: pass.steps.clone(),
            varying: ports[..loads].iter().map(Port::varies).collect(),
            narrow: ports.iter().map(Port::is_narrow).collect(),
            stores: pass.stores.iter().map(|&(register, _)| register).collect(),
            accumulators: pass
                .accumulators
                .iter()
                .map(|total| (total.op, total.along == Along::Row, total.register))
                .collect(),
        };
        let compiled =
            |ports: Vec<Port>| Some((Body::compiled(signature(&ports), pass.len, options)?, ports));
        let (body, ports) =
            compiled(ports(options.isa.set() == InstructionSet::Avx512)).unwrap_or_else(|| {
                let ports = ports(false);
                (Body::interpreted(signature(&ports), options), ports)
            });
        Self {
            rows: pass.len / cols,
            cols,
            accumulators: Accumulators::new(pass, cols, blocks, buffers, options.isa, workspace),
            ports,
            loads,
            scalars: pass.steps.iter().filter_map(scalar).collect(),
            body,
        }
    }

    /// Places the buffers that live in a tile: `homes` has each one's offset in the thread's memory.
    pub(super) fn with_tiles(mut self, homes: &[(usize, usize)], rows: usize, buffers: &[Buffer]) -> Self {
        for &(buffer, offset) in homes {
            self.ports
                .iter_mut()
                .for_each(|port| port.place_in_tile(buffer, offset, buffers[buffer].bytes() / rows));
        }
        self
    }

    /// For an epilogue that is given the product, which is of f32, in rows that are `pitch` elements apart.
    pub fn with_product(mut self, buffer: usize, pitch: usize) -> Self {
        self.ports.iter_mut().for_each(|port| port.place_apart(buffer, pitch));
        self
    }

    /// # Safety
    /// As for `run`. The pass is `with_product`, and `product` has the tile's part of that.
    pub unsafe fn run_on_product(&self, frame: &Frame, tile: &Tile, product: *mut f32, scratch: Scratch) {
        // SAFETY: the caller's.
        unsafe {
            self.run(frame, tile, (product.wrapping_sub(tile.cols.start).cast(), tile.rows.start), scratch)
        }
    }

    fn staged_ports(&self) -> usize {
        self.ports.iter().filter(|port| port.is_staged()).count()
    }

    /// Room for one operand's copy of a tile.
    fn stage_bytes(&self) -> usize {
        padded::<AnyLane>(TILE.min(self.rows * self.cols))
    }

    pub fn scratch_bytes(&self) -> usize {
        self.staged_ports() * self.stage_bytes() + padded::<u8>(self.body.scratch_bytes())
    }

    /// Runs all the rows of a block.
    ///
    /// # Safety
    /// As for `run`, and no buffer lives in a tile.
    pub unsafe fn run_block(&self, frame: &Frame, tile: &Tile, scratch: Scratch) {
        // SAFETY: the caller's.
        unsafe {
            self.accumulators.begin_block(frame, tile.block, tile.cols.clone());
            self.run(frame, tile, (std::ptr::null_mut(), 0), scratch);
        }
    }

    /// `local` is the memory of the buffers that live in a tile, and the row that comes first there.
    ///
    /// # Safety
    /// See `Frame`. The tile lies within the pass, its block has begun, and no other thread works on it.
    /// If there are row totals, its columns start at a multiple of `PIECE`.
    pub(super) unsafe fn run(
        &self,
        frame: &Frame,
        tile: &Tile,
        local: (*mut u8, usize),
        mut scratch: Scratch,
    ) {
        let scalar = |&(slot, dtype): &(usize, DType)| AnyLane::new(frame.args[slot].bits(), dtype);
        let mut scalars: SmallVec<[AnyLane; 32]> = self.scalars.iter().map(scalar).collect();
        let origins: SmallVec<[*mut u8; 32]> =
            self.ports.iter().map(|port| port.origin(frame, local)).collect();
        let staged = self.staged_ports();
        let stage_bytes = self.stage_bytes();
        let stages = scratch.take::<u8>(staged * stage_bytes);
        let body_scratch = scratch.take::<u8>(self.body.scratch_bytes());
        let mut cursors = SmallVec::<[Cursor; 64]>::new();
        for cols in chunks(tile.cols.clone(), PIECE) {
            let most_rows = if staged > 0 { TILE / cols.len() } else { usize::MAX };
            let mut row = tile.rows.start;
            while row < tile.rows.end {
                let rows = self.ports.iter().map(|port| port.rows_at_one_stride(row));
                let rows = row..row + rows.fold(most_rows.min(tile.rows.end - row), usize::min);
                let mut stage = stages;
                let mut pending = SmallVec::<[_; 16]>::new();
                cursors.clear();
                for (at, (port, &origin)) in self.ports.iter().zip(&origins).enumerate() {
                    cursors.push(port.cursor(origin, stage, row, &cols));
                    if port.is_staged() {
                        if at < self.loads {
                            // SAFETY: the tile is inside the access, and has at most `TILE` elements.
                            unsafe { port.stage_in(origin, stage, &rows, &cols) };
                        } else {
                            pending.push((port, origin, stage));
                        }
                        stage = stage.wrapping_add(stage_bytes);
                    }
                }
                cursors.extend(self.accumulators.cursors(frame, tile.block, row, cols.start));
                cursors
                    .extend(scalars.iter_mut().map(|lane| Cursor { at: lane.0.as_mut_ptr(), row_step: 0 }));
                // SAFETY: the cursors are in the signature's order, and each covers these rows and columns.
                unsafe {
                    self.body.run(&mut cursors, rows.len(), cols.len(), body_scratch);
                    pending
                        .into_iter()
                        .for_each(|(port, origin, stage)| port.stage_out(origin, stage, &rows, &cols));
                }
                row = rows.end;
            }
        }
    }
}
