//! Straight-line vector code in single-assignment form, before registers are chosen.

use smallvec::SmallVec;

use crate::backend::cpu::math::{Machine, Micro};

/// The most vectors that one trip of the column loop handles.
pub(super) const MAX_COPIES: usize = 4;

/// A vector that can be read from memory at any time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InMemory {
    Constant(u32),
    Slot(usize),
    TailMask,
}

/// An instruction on registers: one that the maths functions share, or one that only the JIT needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Compute {
    Shared(Micro),
    Sqrt,
    Floor,
    Round,
    LessOrEqual,
    NotEqual,
    IntMul,
    IntEqual,
    SignedGreater,
    ShiftRight(u8),
    /// Exchanges each lane with the one this many away.
    Swap(usize),
}

impl Compute {
    fn arity(self) -> usize {
        match self {
            Self::Shared(Micro::MulAdd | Micro::Select) => 3,
            Self::Shared(Micro::ShiftLeft(_) | Micro::SignedShiftRight(_) | Micro::SignedToFloat) => 1,
            Self::Sqrt | Self::Floor | Self::Round | Self::ShiftRight(_) | Self::Swap(_) => 1,
            _ => 2,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Emits nothing.
    Memory(InMemory),
    Compute(Compute),
    /// The `vector`-th vector from the current column. In the tail, only the lanes of the mask.
    Load {
        cursor: usize,
        vector: usize,
    },
    Store {
        cursor: usize,
        vector: usize,
    },
    /// The same for the low 16 bits of each lane.
    LoadHalves {
        cursor: usize,
        vector: usize,
    },
    StoreHalves {
        cursor: usize,
        vector: usize,
    },
    /// The first lane of the row, in all lanes.
    Broadcast {
        cursor: usize,
    },
    StoreFirstLane {
        cursor: usize,
    },
    Save {
        slot: usize,
    },
}

/// It defines the value of its own position.
pub(super) struct Line {
    pub kind: Kind,
    pub inputs: SmallVec<[usize; 3]>,
}

/// One value in each of the block's copies.
pub(super) type Copies = [usize; MAX_COPIES];

/// Code for `copies` vectors at once. Each op is laid down for all of them in turn, which hides its latency.
pub(super) struct Block {
    pub lines: Vec<Line>,
    pub copies: usize,
    pub is_tail: bool,
}

impl Block {
    pub fn new(copies: usize, is_tail: bool) -> Self {
        Self { lines: Vec::new(), copies, is_tail }
    }

    pub fn memory(&mut self, place: InMemory) -> Copies {
        let known = self.lines.iter().position(|line| line.kind == Kind::Memory(place));
        [known.unwrap_or_else(|| self.line(Kind::Memory(place), SmallVec::new())); MAX_COPIES]
    }

    fn line(&mut self, kind: Kind, inputs: SmallVec<[usize; 3]>) -> usize {
        self.lines.push(Line { kind, inputs });
        self.lines.len() - 1
    }

    /// A line for each copy.
    pub fn each(&mut self, kind: impl Fn(usize) -> Kind, inputs: &[Copies]) -> Copies {
        let mut values = [0; MAX_COPIES];
        for copy in 0..self.copies {
            values[copy] = self.line(kind(copy), inputs.iter().map(|input| input[copy]).collect());
        }
        values
    }

    pub fn compute(&mut self, op: Compute, inputs: &[Copies]) -> Copies {
        self.each(|_| Kind::Compute(op), &inputs[..op.arity()])
    }

    /// The most values that need a register at once.
    pub fn pressure(&self) -> usize {
        let mut live = vec![false; self.lines.len()];
        let mut most = 1;
        for (at, line) in self.lines.iter().enumerate().rev() {
            live[at] = false;
            line.inputs
                .iter()
                .for_each(|&input| live[input] = !matches!(self.lines[input].kind, Kind::Memory(_)));
            most = most.max(live.iter().filter(|&&is_live| is_live).count());
        }
        most
    }
}

impl Machine for Block {
    type Value = Copies;

    fn bits(&mut self, bits: u32) -> Copies {
        self.memory(InMemory::Constant(bits))
    }

    fn apply(&mut self, op: Micro, operands: [Copies; 3]) -> Copies {
        self.compute(Compute::Shared(op), &operands)
    }
}
