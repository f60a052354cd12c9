//! Runs whose quants of 4 bits each choose a level from a table.

#![allow(unsafe_op_in_unsafe_fn, reason = "it has the requirement that `Lanes` states")]

use super::{Blocks, Lanes, RUN, nibbles};

pub(in crate::backend::encoding) struct Levels(pub [i8; 16]);

impl Levels {
    /// Writes the 16 bytes of a run. A value that is not finite gets a level that is not 0, so that it shows.
    pub fn encode(&self, values: &[f32], scale: f32, bytes: &mut [u8]) {
        let values = &values[..RUN];
        let (mut choices, mut errors) = ([7u32; RUN], [f32::INFINITY; RUN]);
        for (choice, &level) in (0..).zip(&self.0) {
            for at in 0..RUN {
                let error = (f32::from(level) * scale - values[at]).abs();
                choices[at] = if error < errors[at] { choice } else { choices[at] };
                errors[at] = errors[at].min(error);
            }
        }
        for (at, byte) in bytes[..RUN / 2].iter_mut().enumerate() {
            *byte = (choices[at] | choices[at + RUN / 2] << 4) as u8;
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
