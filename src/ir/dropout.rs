//! The numbers of dropout, which the graph and attention's kernels must agree on.

/// An element is dropped if its 32 random bits are below this.
pub(crate) fn threshold(rate: f64) -> u32 {
    (rate * (1u64 << 32) as f64) as u32
}

/// What the other elements are multiplied by.
pub(crate) fn scale(rate: f64) -> f64 {
    if rate < 1.0 { (1.0 - rate).recip() } else { 0.0 }
}
