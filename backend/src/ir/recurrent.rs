//! The cells of recurrent layers.
//!
//! Only what must go step by step is an op. The products with the inputs, and the gradients of all weights, are large
//! matrix products outside it.

/// With `h` hidden units, a step keeps four `gates` of `h` for the backward pass, and has a bias for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// Its state is the hidden values, then the cell's. It keeps the input, forget, cell and output gates.
    Lstm,
    /// It keeps the reset and update gates, the term of the new gate that comes from the state, and the new gate.
    Gru,
}

impl Cell {
    pub const KEPT: usize = 4;

    /// The gates that the weights have rows for.
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// The parts of a state.
    pub fn parts(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Lstm { "lstm" } else { "gru" }
    }
}
