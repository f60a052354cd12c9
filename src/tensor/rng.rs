//! A small seeded generator.

use std::f64::consts::TAU;

use crate::graph::Key;

/// The splitmix64 generator: one seed always gives the same numbers, on every system.
///
/// A random tensor takes one or two numbers from it when it is built, whatever its size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rng {
    state: u64,
}

impl Rng {
    const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

    /// The generator for `seed`.
    pub fn new(seed: u64) -> Self {
        Self { state: seed }
    }

    /// 64 random bits.
    pub fn next_u64(&mut self) -> u64 {
        self.state = self.state.wrapping_add(Self::INCREMENT);
        let z = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A number in `[0, 1)`.
    pub fn uniform(&mut self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A number with mean 0 and variance 1, by the Box-Muller transform.
    pub fn normal(&mut self) -> f64 {
        libm::sqrt(-2.0 * libm::log(1.0 - self.uniform())) * libm::cos(TAU * self.uniform())
    }

    /// A whole number in `0..bound`.
    ///
    /// # Panics
    /// If `bound` is 0.
    #[track_caller]
    pub fn below(&mut self, bound: usize) -> usize {
        assert!(bound > 0, "below: there is no number below 0");
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// The generator as it will be after `draws` calls of `next_u64`.
    pub(crate) fn skipped(&self, draws: u64) -> Self {
        Self { state: self.state.wrapping_add(Self::INCREMENT.wrapping_mul(draws)) }
    }

    /// The seed of a generator that goes on from here.
    pub(crate) fn state(&self) -> u64 {
        self.state
    }

    pub(crate) fn key(&mut self) -> Key {
        Key::new(self.next_u64())
    }
}
