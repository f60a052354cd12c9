//! What may differ from one layer of an [`Architecture`](super::Architecture) to the next.

use super::Rope;
use crate::nn::GatedDeltaConfig;

/// One layer of an [`Architecture`](super::Architecture).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// `None` for a layer that knows no positions.
    pub rope: Option<Rope>,
    /// A token attends to this many, itself among them.
    pub window: Option<usize>,
    /// In place of the MLP, or beside it.
    pub experts: Option<Experts>,
    /// A [`GatedDeltaNet`](crate::nn::GatedDeltaNet) in place of attention, as in Qwen3.5.
    pub delta: Option<GatedDeltaConfig>,
    /// Where attention's keys and values come from.
    pub keys: KeySource,
    /// In place of the architecture's.
    pub head_dim: Option<usize>,
    /// In place of the architecture's.
    pub kv_heads: Option<usize>,
    /// In place of the architecture's.
    pub intermediate_size: Option<usize>,
}

/// Where a [`Layer`]'s keys and values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeySource {
    /// A projection for each.
    #[default]
    Own,
    /// One projection for both.
    OwnAsValues,
    /// The earlier layer with this number, whose cache it reads. That has the same heads and window, and its own keys.
    Layer(usize),
}

/// The sizes of a [`MixtureOfExperts`](crate::nn::MixtureOfExperts).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many each token goes through.
    pub chosen: usize,
    /// The features within each.
    pub intermediate_size: usize,
    /// Whether the chosen ones' probabilities are scaled to a sum of 1.
    pub normalized: bool,
    /// Whether they and their router have biases, as in gpt-oss.
    pub biases: bool,
    /// The features within one more that every token goes through, as in Qwen3.5.
    pub shared_size: Option<usize>,
    /// Whether they run beside the MLP, with its activation and with norms and scales of their own, as in Gemma 4.
    pub beside_mlp: bool,
}
