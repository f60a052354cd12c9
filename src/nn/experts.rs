//! A mixture of experts.

use super::routing::Routes;
use super::{Dense, Matrix, init};
use crate::error::Result;
use crate::graph::{Grouping, Node};
use crate::ir::{Composite, DType};
use crate::shape::compare::after;
use crate::shape::{Dim, Dyn, Prod, Project, Shape, Size, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Forward, Module, Param, Precision, Rng, Tensor, shape, sizes};

const LAYER: &str = "MixtureOfExperts";

/// `E` experts, each a [`SwiGlu`](super::SwiGlu) through `F` features, of which a router chooses a few for each position:
/// `[.., D] -> [.., D]`.
///
/// Only the chosen experts are multiplied, in the backward pass too, and no token is dropped. One plan serves any choices.
/// [`Routing`](super::Routing) gives the loss that keeps the router's choices even.
#[derive(Module, Clone, Debug)]
#[doc(alias = "MoE")]
pub struct MixtureOfExperts<D: Dim, F: Dim, E: Dim> {
    /// Scores the experts. It stays f32 in any precision.
    #[module(rename = "gate")]
    pub router: Dense<D, E>,
    /// The matrices of all experts lie one below the other.
    #[module(rename = "experts.gate_proj.weight")]
    gate: Param<Matrix<Prod<E, F>, D>>,
    #[module(rename = "experts.up_proj.weight")]
    up: Param<Matrix<Prod<E, F>, D>>,
    #[module(rename = "experts.down_proj.weight")]
    down: Param<Matrix<Prod<E, D>, F>>,
    #[module(skip)]
    chosen: usize,
    #[module(skip)]
    is_normalized: bool,
}

impl<D: Dim, F: Dim, E: Dim> MixtureOfExperts<D, F, E> {
    /// The results of the `chosen` likeliest experts are weighted by their probabilities among all.
    ///
    /// # Panics
    /// If more are chosen than there are.
    #[track_caller]
    pub fn new(chosen: usize, rng: &mut Rng) -> Self {
        const { check::require([check::all_constant("new", <shape![D, F, E]>::AXES)]) };
        Self::new_sized(Size::constant(), Size::constant(), Size::constant(), chosen, rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    ///
    /// # Panics
    /// As for that.
    #[track_caller]
    pub fn new_sized(
        width: Size<D>,
        intermediate_size: Size<F>,
        experts: Size<E>,
        chosen: usize,
        rng: &mut Rng,
    ) -> Self {
        let fits = check::at_most(Some(chosen), Some(experts.get()), "# experts cannot be chosen among #");
        shape_error::report(raw::require(LAYER, fits));
        let mut router = Dense::new_sized(width, experts, rng).without_bias();
        // A router is small, and rounding it would change which experts are chosen.
        router.set_precision_rule(|_| Precision::F32);
        let (gate, _) =
            init::as_in_pytorch(sizes![experts * intermediate_size, width], intermediate_size, rng);
        let (up, _) = init::as_in_pytorch(sizes![experts * intermediate_size, width], intermediate_size, rng);
        let (down, _) = init::as_in_pytorch(sizes![experts * width, intermediate_size], width, rng);
        for slot in [gate.slot(), up.slot(), down.slot()] {
            slot.set_matrices(experts.get());
        }
        Self { router, gate, up, down, chosen, is_normalized: false }
    }

    /// With the chosen experts' probabilities scaled to a sum of 1.
    #[must_use]
    pub fn normalized(self) -> Self {
        Self { is_normalized: true, ..self }
    }

    /// The same layer, with only its width in its type.
    pub(super) fn with_dyn_sizes(self) -> MixtureOfExperts<D, Dyn, Dyn> {
        let Self { router, gate, up, down, chosen, is_normalized } = self;
        let (gate, up, down) = (gate.retyped(), up.retyped(), down.retyped());
        MixtureOfExperts { router: router.with_dyn_outputs(), gate, up, down, chosen, is_normalized }
    }

    #[track_caller]
    fn mix(&self, x: &Raw, logits: &Node) -> Result<Node> {
        x.has_features(LAYER, self.gate.slot().shape()[1])?;
        let site = std::panic::Location::caller();
        let (rows, logits) = (x.node.as_rows(), logits.as_rows());
        let experts = logits.shape()[1];
        let probabilities = logits.composite(Composite::Softmax { axis: 1 });
        let [mut weights, choices] = probabilities.sorted(1, true, self.chosen);
        if self.is_normalized {
            weights = weights.div(weights.sum(&[1]));
        }
        Routes { logits, probabilities, choices: choices.clone() }.note();

        // Each choice is a row, and those of one expert are neighbours.
        let Grouping { index, sources, places } = Grouping::new(&choices.reshape(&[choices.len()]));
        let inputs =
            rows.gather_rows(&sources.div(Node::constant(self.chosen as f64, &[], DType::U32)), site);
        let gate = self.gate.kept().routed_product(&inputs, &index, experts, true);
        let up = self.up.kept().routed_product(&inputs, &index, experts, true);
        let outputs = self.down.kept().routed_product(&gate.silu().mul(up), &index, experts, true);
        let by_choice = outputs.gather_rows(&places.reshape(choices.shape()), site);
        Ok(by_choice.mul(weights.unsqueeze(2)).sum(&[1]).reshape(x.node.shape()))
    }
}

impl<S: Project<D>, D: Dim, F: Dim, E: Dim> Forward<Tensor<S>> for MixtureOfExperts<D, F, E> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.mix(&x.raw, self.router.forward(&x.clone().into_dyn()).node()))
    }
}
