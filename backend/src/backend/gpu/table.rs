//! A schedule's parameters in the form in which a run works them out fastest, since it does so for thousands.

use super::generate::{Parameter, Schedule};
use crate::ir::DType;
use crate::ir::plan::{Access, Home};

/// Where a buffer lies: one of a run's bases, and so many bytes after it.
#[derive(Clone, Copy)]
pub(super) struct BufferAddress {
    pub base: u32,
    pub offset: i64,
}

/// The first base is the arena's. Those of `Table::outside` follow.
const ARENA: u32 = 0;

#[derive(Clone, Copy)]
pub(super) enum Entry {
    Address(BufferAddress),
    /// The argument in this slot, as an f32.
    Single(u32),
    /// It must be worked out from the schedule's own.
    Other,
}

pub(super) struct Table {
    /// The buffers that are inputs or results.
    pub outside: Vec<usize>,
    /// For each buffer.
    pub places: Vec<BufferAddress>,
    /// For each parameter.
    pub entries: Vec<Entry>,
}

impl Table {
    pub fn new(schedule: &Schedule) -> Self {
        let mut table = Self { outside: Vec::new(), places: Vec::new(), entries: Vec::new() };
        for (at, buffer) in schedule.buffers.iter().enumerate() {
            table.places.push(match buffer.home {
                Home::Input(_) | Home::Result(_) => {
                    table.outside.push(at);
                    BufferAddress { base: table.outside.len() as u32, offset: 0 }
                }
                Home::Arena(offset) => BufferAddress { base: ARENA, offset: offset as i64 },
                Home::Nowhere | Home::Iota | Home::Tile => BufferAddress { base: ARENA, offset: 0 },
            });
        }
        let entry = |parameter: &Parameter| match *parameter {
            Parameter::Address(Access { buffer, ref layout, ref shifts }) if shifts.is_empty() => {
                let BufferAddress { base, offset } = table.places[buffer];
                let first = layout.offset as i64 * schedule.buffers[buffer].dtype.size() as i64;
                Entry::Address(BufferAddress { base, offset: offset + first })
            }
            Parameter::Scalar(slot, DType::F32) => Entry::Single(slot as u32),
            _ => Entry::Other,
        };
        Self { entries: schedule.parameters.iter().map(entry).collect(), ..table }
    }
}
