//! The numbers of dropout, which the graph and attention's kernels must agree on.

use super::Binary;

/// The hash takes 32 bits of a position. So that it does not repeat, each later period of 2^32 positions adds this once more
/// between the two rounds. It is odd, and about 2^32 over the golden ratio.
pub const PERIOD_OFFSET: u32 = 0x9e37_79b9;

/// Those of the position that is number `within` of its `period`.
#[inline(always)]
pub(crate) fn random_bits(period: u32, within: u32, key: [u32; 2]) -> u32 {
    Binary::hash(Binary::hash(within, key[0]).wrapping_add(period.wrapping_mul(PERIOD_OFFSET)), key[1])
}

/// An element is dropped if its 32 random bits are below this.
pub fn threshold(rate: f64) -> u32 {
    (rate * (1u64 << 32) as f64) as u32
}

/// What the other elements are multiplied by.
pub fn scale(rate: f64) -> f64 {
    if rate < 1.0 { (1.0 - rate).recip() } else { 0.0 }
}
