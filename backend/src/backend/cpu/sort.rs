//! Sorting and top-k: the positions of the first elements of each line, in order.
//!
//! An element's rank and position are packed into one integer, so an unstable sort of those is a stable one of the
//! line. For a few of many, only candidates are kept, and one pass finds them. For very few, a pass in vectors first finds a bound
//! that rules out nearly all others.

use std::mem::MaybeUninit;

use super::scan::Lines;
use super::scratch::{Need, padded};
use super::{Frame, Isa};
use crate::ir::plan::Call;
use crate::ir::{DType, Element, Scalar, with_element};

/// The fewest candidates that are gathered between two selections.
const FEWEST_CANDIDATES: usize = 512;
/// The elements that are compared at once, a bit of a mask for each. No more than so many can be wanted of a line that is bounded.
const LANES: usize = u32::BITS as usize;

/// A rank in the high bits, and a position in the low 32.
trait Entry: Copy + Ord {
    /// As narrow as can be, so that many fit a vector.
    type Rank: Copy + Ord;
    const MAX: Self;
    fn narrowed(rank: u64) -> Self::Rank;
    fn new(rank: Self::Rank, position: usize) -> Self;
    fn position(self) -> u32;
}

macro_rules! entries {
    ($($type:ty: $rank:ty),*) => {$(
        impl Entry for $type {
            type Rank = $rank;
            const MAX: Self = <$type>::MAX;
            #[inline(always)]
            fn narrowed(rank: u64) -> $rank {
                rank as $rank
            }
            #[inline(always)]
            fn new(rank: $rank, position: usize) -> Self {
                Self::from(rank) << 32 | position as Self
            }
            fn position(self) -> u32 {
                self as u32
            }
        }
    )*};
}
entries!(u64: u32, u128: u64);

/// How many entries a task holds.
fn capacity(call: &Call, axis: usize) -> usize {
    let wanted = call.outputs[0].layout.shape[axis];
    call.inputs[0].layout.shape[axis].min(wanted + wanted.max(FEWEST_CANDIDATES))
}

pub(super) fn scratch(call: &Call, axis: usize, dtype: DType) -> Need {
    let bytes = if dtype.size() <= size_of::<u32>() { padded::<u64> } else { padded::<u128> };
    Need { bytes_per_task: bytes(capacity(call, axis)), tasks: Lines::new(call, axis).tasks() }
}

/// # Safety
/// See `Frame`.
pub(super) unsafe fn argsort(call: &Call, axis: usize, descending: bool, isa: Isa, frame: &Frame) {
    // SAFETY: the caller's, and the input holds `T`.
    with_element!(frame.dtype(&call.inputs[0]), T => unsafe {
        if size_of::<T>() <= size_of::<u32>() {
            argsort_as::<T, u64>(call, axis, descending, isa, frame);
        } else {
            argsort_as::<T, u128>(call, axis, descending, isa, frame);
        }
    });
}

unsafe fn argsort_as<T: Element, E: Entry>(
    call: &Call,
    axis: usize,
    descending: bool,
    isa: Isa,
    frame: &Frame,
) {
    let lines = Lines::new(call, axis);
    let wanted = call.outputs[0].layout.shape[axis];
    let capacity = capacity(call, axis);
    let flip = if descending { highest_rank::<T>() } else { 0 };
    let is_bounded = wanted <= LANES && lines.len >= LANES && call.inputs[0].layout.strides[axis] == 1;
    frame.scratch.for_each(scratch(call, axis, T::DTYPE), |task, mut scratch| {
        // SAFETY: the memory is this task's alone, and need not be initialized.
        let room =
            unsafe { std::slice::from_raw_parts_mut(scratch.take::<MaybeUninit<E>>(capacity), capacity) };
        for (from, to) in lines.of_task::<T, u32>(task, frame) {
            let chosen = if is_bounded {
                // SAFETY: the line is contiguous.
                let line = unsafe { std::slice::from_raw_parts(from.at(0), lines.len) };
                isa.vectorize(
                    #[inline(always)]
                    |_| few_smallest(line, flip, wanted, room),
                )
            } else {
                // SAFETY: `at` is below the line's length.
                let entry = |at: usize| E::new(E::narrowed(rank(unsafe { *from.at(at) }) ^ flip), at);
                smallest((0..lines.len).map(entry), wanted, room)
            };
            for (at, entry) in chosen.iter().enumerate() {
                // SAFETY: the result's line has `wanted` elements, and only this task writes it.
                unsafe { to.at(at).write(entry.position()) };
            }
        }
    });
}

/// As `smallest`, for a line of at least `LANES` elements, of which at most as many are wanted. Each rank is flipped in the bits of `flip`.
///
/// Each lane has a least rank. If `wanted` of those are within a bound, then so are the elements that are looked for.
#[inline(always)]
fn few_smallest<'a, T: Element, E: Entry>(
    line: &[T],
    flip: u64,
    wanted: usize,
    room: &'a mut [MaybeUninit<E>],
) -> &'a [E] {
    let (blocks, rest) = line.as_chunks::<LANES>();
    let mut least = [E::narrowed(u64::MAX); LANES];
    for block in blocks {
        for (least, &value) in least.iter_mut().zip(block) {
            *least = E::narrowed(rank(value) ^ flip).min(*least);
        }
    }
    // Counting has no branch to mispredict, as a selection would.
    let mut lower = [0u32; LANES];
    for other in least {
        for (lower, &own) in lower.iter_mut().zip(&least) {
            *lower += u32::from(other < own);
        }
    }
    let mut bound = E::narrowed(0);
    for (&lower, &own) in lower.iter().zip(&least) {
        bound = bound.max(if lower < wanted as u32 { own } else { E::narrowed(0) });
    }

    let mut candidates = Candidates::new(wanted, room);
    let entry = |at: usize| E::new(E::narrowed(rank(line[at]) ^ flip), at);
    for (number, block) in blocks.iter().enumerate() {
        let mut within = 0u32;
        for (lane, &value) in block.iter().enumerate() {
            within |= u32::from(E::narrowed(rank(value) ^ flip) <= bound) << lane;
        }
        while within != 0 {
            candidates.offer(entry(number * LANES + within.trailing_zeros() as usize));
            within &= within - 1;
        }
    }
    (line.len() - rest.len()..line.len()).for_each(|at| candidates.offer(entry(at)));
    candidates.finish()
}

/// The `wanted` smallest of `entries`, in order. `room` is as for `Candidates`.
fn smallest<E: Entry>(entries: impl Iterator<Item = E>, wanted: usize, room: &mut [MaybeUninit<E>]) -> &[E] {
    let mut candidates = Candidates::new(wanted, room);
    entries.for_each(|entry| candidates.offer(entry));
    candidates.finish()
}

/// The entries that may still be among the `wanted` smallest.
struct Candidates<'a, E> {
    /// It holds all that are offered, or more than `wanted`. The first `count` have been written.
    room: &'a mut [MaybeUninit<E>],
    count: usize,
    wanted: usize,
    bound: E,
}

impl<'a, E: Entry> Candidates<'a, E> {
    fn new(wanted: usize, room: &'a mut [MaybeUninit<E>]) -> Self {
        Self { room, count: 0, wanted, bound: E::MAX }
    }

    #[inline(always)]
    fn offer(&mut self, entry: E) {
        if entry > self.bound {
            return;
        }
        if self.count == self.room.len() {
            // SAFETY: all of the room has been written.
            self.bound = *unsafe { self.room.assume_init_mut() }.select_nth_unstable(self.wanted - 1).1;
            self.count = self.wanted;
        }
        self.room[self.count].write(entry);
        self.count += 1;
    }

    /// The smallest, in order.
    fn finish(self) -> &'a [E] {
        // SAFETY: the first `count` have been written.
        let candidates = unsafe { self.room[..self.count].assume_init_mut() };
        if candidates.len() > 2 * self.wanted {
            candidates.select_nth_unstable(self.wanted - 1);
            candidates[..self.wanted].sort_unstable();
        } else {
            candidates.sort_unstable();
        }
        &candidates[..self.wanted]
    }
}

fn highest_rank<T>() -> u64 {
    if size_of::<T>() <= size_of::<u32>() { u32::MAX.into() } else { u64::MAX }
}

/// A number up to `highest_rank` that sorts as `value` does, with NaN last and both zeros equal.
#[inline(always)]
fn rank<T: Element>(value: T) -> u64 {
    let highest = highest_rank::<T>();
    let sign = highest / 2 + 1;
    let bits = |x: f64| if T::DTYPE == DType::F64 { x.to_bits() } else { (x as f32).to_bits().into() };
    match value.to_scalar() {
        Scalar::Float(x) if x.is_nan() => highest,
        Scalar::Float(x) if x < 0.0 => bits(x) ^ highest,
        Scalar::Float(x) => bits(x) | sign,
        Scalar::Int(n) if matches!(T::DTYPE, DType::I32 | DType::I64) => (n as u64 ^ sign) & highest,
        Scalar::Int(n) => n as u64,
    }
}
