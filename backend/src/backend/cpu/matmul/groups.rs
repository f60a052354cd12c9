//! Finds the groups of rows that have chosen one matrix, and cuts each group's product into tiles.
//!
//! A group gets tasks in proportion to its rows, so the threads' shares are even however the rows have chosen.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::backend::cpu::chunk::{even_size, nth_chunk};
use crate::backend::cpu::operands::STRIP;

/// The tallest tile. It packs its right operand for itself, which so many rows make up for.
pub(super) const MAX_TILE_ROWS: usize = 288;

/// The rows that have chosen one matrix.
pub(super) struct Group {
    pub matrix: usize,
    pub rows: Range<usize>,
    tiles: Tiles,
    first_task: usize,
}

/// How one group's result is cut.
pub(super) struct Tiles {
    /// The rows and the columns of the whole, and those of a tile.
    whole: [usize; 2],
    tile: [usize; 2],
}

/// The tiles that suit a kernel.
#[derive(Clone, Copy)]
pub(super) struct TileShape {
    /// The columns are a multiple of the first, and at most the second.
    pub unit: usize,
    pub max_cols: usize,
    /// The rows for each column at which a tile reads and packs the least.
    pub aspect: f64,
}

impl Tiles {
    /// About `tasks` of them, or more if they would be too large.
    pub fn new([rows, cols]: [usize; 2], tasks: usize, shape: TileShape) -> Self {
        let mut down = rows.div_ceil(MAX_TILE_ROWS);
        let mut across = cols.div_ceil(shape.max_cols);
        while down * across < tasks {
            if (rows / down) as f64 > shape.aspect * (cols / across) as f64 {
                down += 1;
            } else {
                across += 1;
            }
        }
        let height = even_size(rows, rows.div_ceil(down).next_multiple_of(STRIP), STRIP);
        let width = even_size(cols, cols.div_ceil(across).next_multiple_of(shape.unit), shape.unit);
        Self { whole: [rows, cols], tile: [height, width] }
    }

    fn across(&self) -> usize {
        self.whole[1].div_ceil(self.tile[1])
    }

    fn count(&self) -> usize {
        self.whole[0].div_ceil(self.tile[0]) * self.across()
    }
}

/// One tile of a group's result.
pub(super) struct Task<'a> {
    pub group: &'a Group,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

/// The groups of one run, in the order of their matrices.
pub(super) struct Groups<'a> {
    pub all: &'a [Group],
    pub tasks: usize,
}

impl<'a> Groups<'a> {
    /// `index` has each row's matrix, in rising order. Whatever it holds, the groups cover each row once.
    ///
    /// `tiles_of` cuts the result of a group of so many rows, unless that has none. `room` has a place for each matrix.
    pub fn find(
        index: &[u32],
        room: &'a mut [MaybeUninit<Group>],
        tiles_of: impl Fn(usize) -> Option<Tiles>,
    ) -> Self {
        let matrices = room.len();
        let (mut count, mut tasks, mut start) = (0, 0, 0);
        for matrix in 0..matrices {
            let is_own = |&&chosen: &&u32| chosen as usize <= matrix || matrix + 1 == matrices;
            let len = index[start..].iter().take_while(is_own).count();
            if let Some(tiles) = tiles_of(len) {
                let first_task = tasks;
                tasks += tiles.count();
                room[count].write(Group { matrix, rows: start..start + len, tiles, first_task });
                count += 1;
            }
            start += len;
        }
        // SAFETY: the first `count` have been written.
        Self { all: unsafe { room[..count].assume_init_mut() }, tasks }
    }

    pub fn task(&self, number: usize) -> Task<'a> {
        let group = &self.all[self.all.partition_point(|group| group.first_task <= number) - 1];
        let Tiles { whole, tile } = group.tiles;
        let (own, across) = (number - group.first_task, group.tiles.across());
        Task {
            group,
            rows: nth_chunk(own / across, tile[0], whole[0]),
            cols: nth_chunk(own % across, tile[1], whole[1]),
        }
    }
}
