//! Runs whose quants of 4 bits each choose a level from a table.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::{Blocks, Lanes, RUN, nibbles};

pub(in crate::backend::encoding) struct Levels(pub [i8; 16]);

impl Levels {
    /// Writes the 16 bytes of a run. A value that is not finite gets a level that is not 0, so that it shows.
    pub fn encode(&self, values: &[f32], scale: f32, bytes: &mut [u8]) {
        let choose = |value: f32| {
            let error = |choice: &u8| (f32::from(self.0[usize::from(*choice)]) * scale - value).abs();
            let nearest = (0..16).min_by(|a, b| error(a).total_cmp(&error(b)));
            nearest.filter(|_| value.is_finite()).unwrap_or(7)
        };
        for (at, byte) in bytes[..RUN / 2].iter_mut().enumerate() {
            *byte = choose(values[at]) | choose(values[at + RUN / 2]) << 4;
        }
    }

    #[inline(always)]
    pub fn decode(&self, bytes: &[u8], scale: f32) -> [f32; RUN] {
        nibbles(bytes).map(|choice| scale * f32::from(self.0[usize::from(choice)]))
    }

    /// The levels of the run at `offset`, with `zero` added to each.
    #[inline(always)]
    pub unsafe fn unpack<L: Lanes>(&self, blocks: Blocks, offset: usize, zero: i32) -> [L::Words; 8] {
        // Plain loops, which are unrolled and folded where `map` may stay a call.
        let mut table = [0; 16];
        for (entry, &level) in table.iter_mut().zip(&self.0) {
            *entry = (i32::from(level) + zero) as u8;
        }
        let mut words = blocks.nibbles::<L>(offset);
        for word in &mut words {
            *word = L::look_up(table, *word);
        }
        words
    }
}
