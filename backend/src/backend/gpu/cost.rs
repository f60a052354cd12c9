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

/// A GPU that a dry run can plan for. Rates are for a second, as its data sheet has them.
pub(super) struct Card {
    pub name: &'static str,
    pub memory_bytes: u64,
    pub abilities: Abilities,
    multiprocessors: usize,
    bandwidth: f64,
    /// For each `Unit`.
    operations: [f64; 3],
}

const H100: Card = Card {
    name: "h100",
    memory_bytes: 80 << 30,
    abilities: Abilities { capability: 90, overlaps_launches: true },
    multiprocessors: 132,
    bandwidth: 3.35e12,
    operations: [67e12, 495e12, 989e12],
};

pub(super) const CARDS: [Card; 4] = [
    H100,
    Card { name: "h200", memory_bytes: 141_000_000_000, bandwidth: 4.8e12, ..H100 },
    Card {
        name: "a100",
        memory_bytes: 80 << 30,
        abilities: Abilities { capability: 80, overlaps_launches: false },
        multiprocessors: 108,
        bandwidth: 2.039e12,
        operations: [19.5e12, 156e12, 312e12],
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

/// Kernels of one kind come about equally close to a card's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A fused loop, and any other kernel of ours that has no kind of its own.
    Loop,
    /// A matmul with a thin side, which is bound by reading its large operand once.
    WeightStream,
    /// The same without tensor cores, where decoding quantized weights takes longer than reading them.
    ScalarDecoding,
    /// One of more rows without tensor cores, whose blocks wait for each tile along the `depth` in turn.
    TiledMatmul {
        depth: usize,
    },
    /// On tensor cores.
    Attention,
    /// On Hopper's warpgroups.
    WarpgroupAttention,
    /// That of decoding, which follows a table of pages.
    PagedAttention,
    /// The same without tensor cores.
    ScalarPagedAttention,
    /// A recurrent layer's kernel, whose blocks take their steps one after another.
    ThroughTime {
        steps: usize,
    },
    LibraryMatmul,
    LibraryConvolution,
    /// Its input has too few channels for the library's fast kernels, as an image has.
    LibraryNarrowConvolution,
    /// The same in each of several groups, as in a depthwise one.
    LibraryGroupedConvolution,
}

struct Rates {
    /// What a launch takes with nothing to do, in microseconds.
    latency: f64,
    /// The shares of the card's rates.
    bandwidth: f64,
    arithmetic: f64,
}

// Only a measurement may change these rates and the constants after them. docs/devices.md says where each comes from.
impl Kind {
    fn rates(self) -> Rates {
        let (latency, bandwidth, arithmetic) = match self {
            Self::Loop | Self::TiledMatmul { .. } => (1.8, 0.8, 0.26),
            Self::WeightStream => (2.3, 0.94, 0.125),
            Self::ScalarDecoding => (2.3, 0.94, 0.028),
            Self::Attention => (4.0, 0.6, 0.17),
            Self::WarpgroupAttention => (4.0, 0.6, 0.25),
            Self::PagedAttention => (4.0, 0.6, 0.17),
            Self::ScalarPagedAttention => (10.0, 0.3, 0.17),
            Self::ThroughTime { .. } => (5.0, 0.8, 0.4),
            Self::LibraryMatmul => (4.5, 0.8, 0.75),
            Self::LibraryConvolution => (8.0, 0.7, 0.45),
            Self::LibraryNarrowConvolution => (8.0, 0.09, 0.45),
            Self::LibraryGroupedConvolution => (8.0, 0.036, 0.45),
        };
        Rates { latency, bandwidth, arithmetic }
    }
}

/// A library multiplies at least so many rows and columns, however few a matmul has.
pub(super) const LIBRARY_TILE: usize = 64;
/// Our matmuls on tensor cores take as long for fewer rows as for these.
pub(super) const STREAMED_TILE: usize = 16;
/// The share of the multiprocessors that can use all of the bandwidth.
const SATURATING_SHARE: f64 = 0.25;
// In microseconds.
const SAVED_BY_BEGINNING_EARLY: f64 = 1.2;
const STEP_LATENCY: f64 = 0.4;
const TILE_LATENCY_A_TERM: f64 = 0.075;
const TAIL_LATENCY: f64 = 1.0;
/// Before a tail, each block of its launch counts itself.
const COUNTING_A_BLOCK: f64 = 0.005;
/// From the host's first launch of a run until it has seen the last one end, apart from the launches themselves.
pub(super) const RUN_LATENCY: Duration = Duration::from_micros(20);

impl Card {
    /// That of a launch, with the `tail` that its last block goes on to do, if that has any bytes.
    pub fn time(&self, kind: Kind, [main, tail]: [Cost; 2], begins_early: bool) -> Duration {
        let mut micros = kind.rates().latency + self.working(kind, main);
        if begins_early {
            micros -= SAVED_BY_BEGINNING_EARLY;
        }
        if tail.bytes > 0.0 {
            let counting = COUNTING_A_BLOCK * main.blocks.unwrap_or(0) as f64;
            micros += TAIL_LATENCY + counting + self.working(Kind::Loop, tail);
        }
        Duration::from_secs_f64(micros / 1e6)
    }

    /// The microseconds of the slower of memory and arithmetic. A small grid gets its share of each.
    fn working(&self, kind: Kind, cost: Cost) -> f64 {
        let rates = kind.rates();
        let waves = cost.blocks.map_or(1.0, |blocks| blocks.max(1) as f64 / self.multiprocessors as f64);
        let bandwidth = self.bandwidth * rates.bandwidth * (waves / SATURATING_SHARE).min(1.0);
        let arithmetic = self.operations[cost.unit as usize] * rates.arithmetic * waves.min(1.0);
        let busy = 1e6 * f64::max(cost.bytes / bandwidth, cost.operations / arithmetic);
        match kind {
            Kind::ThroughTime { steps } => busy + STEP_LATENCY * steps as f64 * waves.ceil(),
            Kind::TiledMatmul { depth } => busy.max(TILE_LATENCY_A_TERM * depth as f64),
            _ => busy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn micros(kind: Kind, bytes: f64, operations: f64, blocks: usize) -> f64 {
        H100.working(kind, Cost { bytes, operations, unit: Unit::F32, blocks: Some(blocks) })
    }

    #[test]
    fn the_slower_of_memory_and_arithmetic_counts_and_a_small_grid_gets_its_share() {
        let times_as_long = |a: f64, b: f64| (a / b * 100.0).round() / 100.0;
        let (reading, computing) = (micros(Kind::Loop, 1e9, 0.0, 500), micros(Kind::Loop, 0.0, 1e12, 500));
        assert_eq!(times_as_long(micros(Kind::Loop, 1e9, 1e6, 500), reading), 1.0);
        assert_eq!(times_as_long(micros(Kind::Loop, 1e9, 1e12, 500), computing), 1.0);
        assert_eq!(times_as_long(micros(Kind::Loop, 1e9, 0.0, 11), reading), 3.0);
        assert_eq!(times_as_long(micros(Kind::Loop, 0.0, 1e12, 33), computing), 4.0);
    }

    #[test]
    fn steps_through_time_wait_for_each_other_and_for_a_free_multiprocessor() {
        let waiting = |steps, blocks| micros(Kind::ThroughTime { steps }, 0.0, 0.0, blocks);
        assert_eq!(waiting(200, 132), 2.0 * waiting(100, 1));
        assert_eq!(waiting(200, 133), 2.0 * waiting(200, 132));
    }
}
