//! The memory that kernels touch, which decides whether they may run at the same time.

use std::ops::Range;

use crate::ir::plan::{Buffer, Home, ResultBuffer};

/// Some bytes of an input or of the arena, or of a result that is no input's.
#[derive(Clone)]
pub(super) struct Extent {
    home: Home,
    bytes: Range<usize>,
}

impl Extent {
    /// What belongs to no buffer, such as a GPU's status.
    pub const APART: Self = Self { home: Home::Nowhere, bytes: 0..1 };

    /// `None` if it has no memory that kernels could share.
    pub fn of(buffer: &Buffer, results: &[ResultBuffer]) -> Option<Self> {
        let (home, bytes) = match buffer.home {
            Home::Arena(offset) => (Home::Arena(0), offset..offset + buffer.bytes()),
            Home::Result(result) => (results[result].donor.map_or(buffer.home, Home::Input), 0..usize::MAX),
            Home::Input(_) => (buffer.home, 0..usize::MAX),
            Home::Nowhere | Home::Iota | Home::Tile => return None,
        };
        Some(Self { home, bytes })
    }

    /// These of its bytes.
    pub fn part(self, bytes: &Range<usize>) -> Self {
        Self { bytes: self.bytes.start + bytes.start..self.bytes.start + bytes.end, ..self }
    }

    fn overlaps_any(&self, others: &[Self]) -> bool {
        let Self { home, bytes } = self;
        others.iter().any(|other| {
            other.home == *home && other.bytes.start < bytes.end && bytes.start < other.bytes.end
        })
    }
}

#[derive(Clone, Default)]
pub(super) struct Footprint {
    pub read: Vec<Extent>,
    pub written: Vec<Extent>,
}

impl Footprint {
    /// Whether either writes what the other touches.
    pub fn meets(&self, other: &Self) -> bool {
        self.read.iter().chain(&self.written).any(|own| own.overlaps_any(&other.written))
            || self.written.iter().any(|own| own.overlaps_any(&other.read))
    }

    pub fn add(&mut self, other: &Self) {
        self.read.extend_from_slice(&other.read);
        self.written.extend_from_slice(&other.written);
    }
}
