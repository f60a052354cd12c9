//! What a launch has to do, and how long a card is estimated to take for it.

use std::time::Duration;

use super::driver::Abilities;

/// The units that a launch's operations run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Unit {
    #[default]
    F32,
    TF32,
    /// bf16 or f16 on tensor cores.
    Half,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cost {
    /// What it must move through the card's memory.
    pub bytes: f64,
    pub operations: f64,
    pub unit: Unit,
    /// `None` for a library, which is taken to fill the card.
    pub blocks: Option<usize>,
}

/// A GPU that a dry run can plan for. Rates are for a second.
pub(super) struct Card {
    pub name: &'static str,
    pub memory_bytes: u64,
    pub abilities: Abilities,
    multiprocessors: usize,
    bandwidth: f64,
    /// For each `Unit`.
    operations: [f64; 3],
}

/// The H200's bandwidth and its rate of bf16 have been measured. The rest is from the data sheets.
pub(super) const CARDS: [Card; 2] = [
    Card {
        name: "h200",
        memory_bytes: 141_000_000_000,
        abilities: Abilities { capability: 90, overlaps_launches: true },
        multiprocessors: 132,
        bandwidth: 4.3e12,
        operations: [67e12, 395e12, 790e12],
    },
    // Its tensor cores take neither bf16 nor TF32.
    Card {
        name: "t4",
        memory_bytes: 16_000_000_000,
        abilities: Abilities { capability: 75, overlaps_launches: false },
        multiprocessors: 40,
        bandwidth: 320e9,
        operations: [8.1e12; 3],
    },
];

// These four are assumptions. Only a measurement may change them.
pub(super) const LAUNCH: Duration = Duration::from_micros(3);
const SHARE_OF_BANDWIDTH: f64 = 0.85;
const SHARE_IN_A_LIBRARY: f64 = 0.75;
const SHARE_IN_OUR_KERNELS: f64 = 0.3;

impl Card {
    /// Without that of the launch itself.
    pub fn time(&self, cost: Cost) -> Duration {
        let peak = self.operations[cost.unit as usize];
        let rate = peak * if cost.blocks.is_some() { SHARE_IN_OUR_KERNELS } else { SHARE_IN_A_LIBRARY };
        let at_work =
            cost.blocks.map_or(1.0, |blocks| (blocks as f64 / self.multiprocessors as f64).min(1.0));
        let seconds = f64::max(cost.bytes / (self.bandwidth * SHARE_OF_BANDWIDTH), cost.operations / rate);
        Duration::from_secs_f64(seconds / at_work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slower_of_memory_and_arithmetic_counts_and_a_small_grid_gets_its_share() {
        let micros = |bytes, operations, blocks| {
            (CARDS[0].time(Cost { bytes, operations, unit: Unit::Half, blocks }).as_secs_f64() * 1e6).round()
        };
        assert_eq!(micros(3.655e9, 1e9, Some(500)), 1000.0);
        assert_eq!(micros(3.655e9, 1e9, Some(33)), 4000.0);
        assert_eq!(micros(1e6, 5.925e11, None), 1000.0);
        assert_eq!(micros(1e6, 5.925e11, Some(132)), 2500.0);
    }
}
