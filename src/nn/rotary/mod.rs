//! Rotary position embeddings.

mod rotation;
mod scaling;

use std::marker::PhantomData;

pub(super) use rotation::Angles;
pub use rotation::Rotation;
pub use scaling::RopeScaling;
use scaling::{ByLength, Frequencies};

use super::Positions;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{DType, Scalar};
use crate::shape::{Dim, Dyn, Size, check};
use crate::tensor::{on_no_device, raw, shape_error};
use crate::{DynTensor, Module, Tensor, Visitor};

const LAYER: &str = "Rotary";
/// Of a head. Real ones have some hundreds of features.
const MAX_HEAD_DIM: usize = 1 << 20;

/// Which features of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// `i` and `i + D / 2`, as in Hugging Face's Llama files.
    HalfSplit,
    /// `2 i` and `2 i + 1`, as in the paper and GPT-J.
    Interleaved,
}

/// Rotary embeddings for heads of `D` features: each pair of features turns by its frequency times the position.
///
/// [`from_config`](Self::from_config) reads one from a `config.json`.
#[doc(alias = "rope")]
#[derive(Clone, Debug)]
pub struct Rotary<D = Dyn> {
    rope: Rope,
    marker: PhantomData<D>,
}

/// A [`Rotary`] without its type.
#[derive(Clone, Debug)]
struct Rope {
    frequencies: Frequencies,
    pairing: Pairing,
    head_dim: usize,
}

/// On no device.
fn table(values: impl IntoIterator<Item = f64>, shape: &[usize]) -> Node {
    let table: DynTensor = on_no_device(values.into_iter().map(|value| value as f32).collect(), shape);
    table.raw.node
}

const fn pairs_up(width: Option<usize>) -> check::Verdict {
    check::divides(width, Some(2), "a width of # does not divide by #")
}

impl<D: Dim> Rotary<D> {
    /// With the frequencies `base^(-2 i / D)`. The usual base is 10000. An odd width fails the build.
    pub fn new(base: f64, pairing: Pairing) -> Self {
        const { check::require([check::constant("new", D::AXIS), pairs_up(D::SIZE)]) };
        Self::new_sized(Size::constant(), base, pairing)
    }

    /// [`new`](Self::new) with a run-time size.
    ///
    /// # Panics
    /// If the width is odd, or above 1,048,576.
    #[track_caller]
    pub fn new_sized(head_dim: Size<D>, base: f64, pairing: Pairing) -> Self {
        Self::partial(head_dim, head_dim.get(), base, pairing)
    }

    /// One that turns the first `rotary_dim` features of a head, as if there were no others, and leaves the rest.
    ///
    /// # Panics
    /// If `rotary_dim` is odd, or above `head_dim` or 1,048,576.
    #[track_caller]
    pub fn partial(head_dim: Size<D>, rotary_dim: usize, base: f64, pairing: Pairing) -> Self {
        let head_dim = head_dim.get();
        let is_valid = shape_error::report(check_sizes(head_dim, rotary_dim)).is_some();
        let frequencies = Frequencies::new(if is_valid { rotary_dim } else { 0 }, base);
        Self { rope: Rope { frequencies, pairing, head_dim }, marker: PhantomData }
    }

    /// With one of the schemes that stretch a model's context.
    ///
    /// # Errors
    /// If one of its numbers is out of range, or it has factors for another number of pairs.
    pub fn with_scaling(mut self, scaling: &RopeScaling) -> Result<Self> {
        self.rope.frequencies.scale(scaling)?;
        Ok(self)
    }

    /// With each frequency changed, for a scheme of one's own.
    #[must_use]
    pub fn scaled(mut self, change: impl Fn(f64) -> f64) -> Self {
        self.rope.frequencies.change(|_, frequency| change(frequency));
        self
    }

    /// The angles of the tokens of a batch, which all layers can share. Its rows may stand at different positions, and
    /// what it turns then has the batch as its first axis.
    #[track_caller]
    pub fn at_positions(&self, positions: &Positions) -> Rotation<D> {
        Rotation::of(self.rope.at_positions(positions))
    }

    /// The angles of `len` positions from `start` on.
    #[track_caller]
    pub fn at(&self, start: usize, len: usize) -> Rotation<D> {
        // A run-time argument, so that another start compiles no plan.
        let start = Node::scalar(Scalar::Int(start as i128), &[], DType::I64);
        let indices = Node::iota(&[1, len], DType::I64).add(&start);
        self.at_positions(&Positions::of(indices, start.add(len as f64).reshape(&[1, 1])))
    }

    /// The same from a start that is a tensor, such as a cache's [`position`](super::KvCache::position).
    #[track_caller]
    pub fn at_position(&self, start: &Tensor<(), u32>, len: usize) -> Rotation<D> {
        self.at_positions(&Positions::following(start, len))
    }
}

fn check_sizes(head_dim: usize, rotary_dim: usize) -> Result<()> {
    raw::require(LAYER, pairs_up(Some(rotary_dim)))?;
    if rotary_dim > MAX_HEAD_DIM {
        return raw::fail(LAYER, format_args!("the width is {rotary_dim}, and the limit is {MAX_HEAD_DIM}"));
    }
    raw::require(LAYER, check::at_most(Some(rotary_dim), Some(head_dim), "it cannot turn # features of #"))
}

impl Rope {
    #[track_caller]
    fn at_positions(&self, positions: &Positions) -> Angles {
        let angles = column(&positions.indices, positions).mul(self.frequencies_at(positions));
        let angles = Angles::new(&angles, self.pairing, self.head_dim);
        let factor = self.frequencies.attention_factor;
        if factor == 1.0 { angles } else { angles.scaled(factor) }
    }

    /// `[pairs]`, or a row for each token if they depend on the length of its sequence.
    #[track_caller]
    fn frequencies_at(&self, positions: &Positions) -> Node {
        let pairs = self.frequencies.usual.len();
        let usual = table(self.frequencies.usual.iter().copied(), &[pairs]);
        match self.frequencies.by_length {
            ByLength::Fixed => usual,
            ByLength::Long { ref frequencies, original_context } => {
                let thresholds = &mut positions.length_dependence().thresholds;
                if !thresholds.contains(&original_context) {
                    thresholds.push(original_context);
                }
                let long = table(frequencies.iter().copied(), &[pairs]);
                match positions.final_length {
                    Some(length) if length > original_context => long,
                    Some(_) => usual,
                    None => {
                        let lengths = DynTensor::<f32>::wrap(column(&positions.lengths, positions));
                        let [long, usual] = [long, usual].map(DynTensor::<f32>::wrap);
                        lengths.gt(original_context as f32).select(long, usual).raw.node
                    }
                }
            }
            ByLength::Dynamic { factor, original_context } => {
                let noted = &mut positions.length_dependence().stretches_from;
                *noted = Some(original_context.min(noted.unwrap_or(usize::MAX)));
                // The base grows by `stretch^(pairs / (pairs - 1))`, so the last frequency falls by `stretch`.
                let lengths = DynTensor::<f32>::wrap(column(&positions.lengths, positions));
                let stretch = (lengths / original_context as f32 - 1.0).relu() * factor as f32 + 1.0;
                let last = pairs.saturating_sub(1).max(1) as f64;
                let exponents = table((0..pairs).map(|pair| -(pair as f64) / last), &[pairs]);
                stretch.pow(DynTensor::<f32>::wrap(exponents)).node().mul(usual)
            }
        }
    }
}

/// A number for each token in f32: `[batch, length, 1]`, or `[length, 1]` if all rows have the same positions.
#[track_caller]
fn column(numbers: &Node, positions: &Positions) -> Node {
    let mut numbers = numbers.expand(positions.indices.shape());
    if numbers.shape()[0] == 1 {
        numbers = numbers.squeeze(&[0]);
    }
    numbers.cast(DType::F32).unsqueeze(numbers.rank())
}

#[diagnostic::do_not_recommend]
impl<D> Module for Rotary<D> {
    fn visit(&self, _: &mut Visitor<'_>) {}
}
