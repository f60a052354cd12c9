//! Sorting and top-k: the positions of the first elements of each line, in order.
//!
//! An element's rank and position are packed into one integer, so an unstable sort of those is a stable one of the
//! line. For a few of many, only candidates are kept, and one pass finds them.

use std::mem::MaybeUninit;
use std::ops::{BitOr, Shl};

use super::Frame;
use super::scan::Lines;
use super::scratch::{Need, padded};
use crate::ir::plan::Call;
use crate::ir::{DType, Element, Scalar, with_element};

/// The fewest candidates that are gathered between two selections.
const FEWEST_CANDIDATES: usize = 512;

/// A rank in the high bits, and a position in the low 32.
trait Entry: Copy + Ord + From<u64> + Shl<u32, Output = Self> + BitOr<Output = Self> {
    const MAX: Self;
    fn position(self) -> u32;
}

macro_rules! entries {
    ($($type:ty),*) => {$(
        impl Entry for $type {
            const MAX: Self = <$type>::MAX;
            fn position(self) -> u32 {
                self as u32
            }
        }
    )*};
}
entries!(u64, u128);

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
pub(super) unsafe fn argsort(call: &Call, axis: usize, descending: bool, frame: &Frame) {
    // SAFETY: the caller's, and the input holds `T`.
    with_element!(frame.dtype(&call.inputs[0]), T => unsafe {
        if size_of::<T>() <= size_of::<u32>() {
            argsort_as::<T, u64>(call, axis, descending, frame);
        } else {
            argsort_as::<T, u128>(call, axis, descending, frame);
        }
    });
}

unsafe fn argsort_as<T: Element, E: Entry>(call: &Call, axis: usize, descending: bool, frame: &Frame) {
    let lines = Lines::new(call, axis);
    let wanted = call.outputs[0].layout.shape[axis];
    let capacity = capacity(call, axis);
    let flip = if descending { highest_rank::<T>() } else { 0 };
    frame.scratch.for_each(scratch(call, axis, T::DTYPE), |task, mut scratch| {
        // SAFETY: the memory is this task's alone, and need not be initialized.
        let room =
            unsafe { std::slice::from_raw_parts_mut(scratch.take::<MaybeUninit<E>>(capacity), capacity) };
        for (from, to) in lines.of_task::<T, u32>(task, frame) {
            // SAFETY: `at` is below the line's length.
            let entry = |at: usize| E::from(rank(unsafe { *from.at(at) }) ^ flip) << 32 | E::from(at as u64);
            for (at, entry) in smallest((0..lines.len).map(entry), wanted, room).iter().enumerate() {
                // SAFETY: the result's line has `wanted` elements, and only this task writes it.
                unsafe { to.at(at).write(entry.position()) };
            }
        }
    });
}

/// The `wanted` smallest of `entries`, in order. `room` holds them all, or more than `wanted`.
fn smallest<E: Entry>(entries: impl Iterator<Item = E>, wanted: usize, room: &mut [MaybeUninit<E>]) -> &[E] {
    /// Leaves the `wanted` smallest at the front, the greatest of them last.
    ///
    /// # Safety
    /// `candidates` are initialized.
    unsafe fn select<E: Entry>(candidates: &mut [MaybeUninit<E>], wanted: usize) -> &mut [E] {
        // SAFETY: the caller's.
        let candidates = unsafe { candidates.assume_init_mut() };
        candidates.select_nth_unstable(wanted - 1);
        &mut candidates[..wanted]
    }
    let mut count = 0;
    let mut bound = E::MAX;
    for entry in entries {
        if entry > bound {
            continue;
        }
        if count == room.len() {
            // SAFETY: all of the room has been written.
            bound = unsafe { select(room, wanted) }[wanted - 1];
            count = wanted;
        }
        room[count].write(entry);
        count += 1;
    }
    // SAFETY: the first `count` have been written.
    let chosen = unsafe { select(&mut room[..count], wanted) };
    chosen.sort_unstable();
    chosen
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
