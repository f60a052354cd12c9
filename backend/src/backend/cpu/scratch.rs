//! Memory that a thread has to itself while it works on a task.
//!
//! Each kernel states its need when the plan is made, and a run finds the memory in its arena before it starts. So
//! scratch is counted and released with the arena, and no kernel can run out of it.

use super::team;
use crate::backend::storage::CacheLine;

/// What a kernel needs.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    pub bytes_per_task: usize,
    /// No fewer than the kernel shares out at once.
    pub tasks: usize,
}

impl Need {
    fn bytes_per_slot(self) -> usize {
        self.bytes_per_task.next_multiple_of(size_of::<CacheLine>())
    }

    /// Enough for either round of tasks.
    pub fn or(self, other: Self) -> Self {
        Self {
            bytes_per_task: self.bytes_per_task.max(other.bytes_per_task),
            tasks: self.tasks.max(other.tasks),
        }
    }

    /// For all the tasks that `threads` can work on at once.
    pub fn bytes(self, threads: usize) -> usize {
        self.bytes_per_slot().saturating_mul(self.tasks.min(threads))
    }
}

/// Uninitialized memory, aligned to a cache line. A copy is the same memory.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it is only an address and a length. `for_each` gives each thread its own part.
unsafe impl Sync for Scratch {}

impl Scratch {
    pub fn new(start: *mut u8, bytes: usize) -> Self {
        Self { start, bytes }
    }

    /// Room for `len` elements, which the rest then lacks.
    pub fn take<T>(&mut self, len: usize) -> *mut T {
        let taken = self.start;
        let bytes = padded::<T>(len);
        self.bytes =
            self.bytes.checked_sub(bytes).expect("a kernel takes no more scratch than it has asked for");
        self.start = self.start.wrapping_add(bytes);
        taken.cast()
    }

    /// As `team::for_each`, with a part of this memory for each task that is running.
    pub fn for_each(&self, need: Need, job: impl Fn(usize, Self) + Sync) {
        let bytes = need.bytes_per_slot();
        team::for_each_with_slot(need.tasks, |task, slot| {
            let mut rest = *self;
            rest.take::<u8>(slot * bytes);
            job(task, Self::new(rest.take(bytes), bytes));
        });
    }
}

/// The bytes that `Scratch::take` uses up.
pub(super) fn padded<T>(len: usize) -> usize {
    (len * size_of::<T>()).next_multiple_of(size_of::<CacheLine>())
}

/// Lays out parts of one block of memory, each on a cache line.
#[derive(Default)]
pub(super) struct Parts {
    pub bytes: usize,
}

impl Parts {
    /// The offset of a new part.
    pub fn add(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += padded::<u8>(bytes);
        offset
    }
}
