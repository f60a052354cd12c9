//! A mixture of experts.

use std::marker::PhantomData;

use super::routing::Routes;
use super::{Activation, Dense, Matrix, Mlp, Vector, init};
use crate::error::Result;
use crate::graph::{Grouping, Node};
use crate::ir::{Composite, DType};
use crate::shape::compare::after;
use crate::shape::{Dim, Dyn, Project, Shape, Size, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{DynTensor, Forward, Module, Param, Precision, Rng, Tensor, Visitor, shape, sizes};

const LAYER: &str = "MixtureOfExperts";

/// `E` experts, each a [`SwiGlu`](super::SwiGlu) through `F` features, of which a router chooses a few for each position:
/// `[.., D] -> [.., D]`.
///
/// Only the chosen experts are multiplied, in the backward pass too, and no token is dropped. One plan serves any choices.
/// [`Routing`](super::Routing) gives the loss that keeps the router's choices even.
#[derive(Clone, Debug)]
#[doc(alias = "MoE")]
pub struct MixtureOfExperts<D: Dim, F: Dim, E: Dim> {
    /// Scores the experts. It stays f32 in any precision.
    pub router: Dense<D, E>,
    router_name: &'static str,
    gate: Stack,
    up: Stack,
    down: Stack,
    shared: Option<SharedExpert<D>>,
    chosen: usize,
    is_normalized: bool,
    glu: Glu,
    marker: PhantomData<fn() -> F>,
}

/// One linear layer of all experts.
#[derive(Module, Clone, Debug)]
struct Stack {
    /// Their matrices lie one below the other.
    weight: Param<Matrix<Dyn, Dyn>>,
    /// A row for each.
    bias: Option<Param<Matrix<Dyn, Dyn>>>,
}

impl Stack {
    fn new(experts: usize, inputs: usize, outputs: usize, rng: &mut Rng) -> Self {
        let sizes = sizes![Dyn::size(experts.saturating_mul(outputs)), Dyn::size(inputs)];
        let (weight, _) = init::as_in_pytorch(sizes, Dyn::size(outputs), rng);
        weight.slot().set_matrices(experts);
        Self { weight, bias: None }
    }

    fn with_bias(self) -> Self {
        let (experts, rows) = (self.weight.slot().matrices(), self.weight.slot().shape()[0]);
        let zeros = Tensor::zeros_sized(sizes![Dyn::size(experts), Dyn::size(rows / experts.max(1))]);
        Self { bias: Some(Param::new(zeros)), ..self }
    }

    /// Each row of `x` through the one of the `experts` that `index` names.
    #[track_caller]
    fn apply(&self, x: &Node, index: &Node, experts: usize) -> Node {
        let product = self.weight.kept().routed_product(x, index, experts, true);
        match &self.bias {
            Some(bias) => product.add(bias.rows(index)),
            None => product,
        }
    }
}

#[derive(Module, Clone, Debug)]
struct SharedExpert<D: Dim> {
    shared_expert: Mlp<D>,
    shared_expert_gate: Dense<D, Dyn>,
}

/// How an expert joins its gate and its up projection.
#[derive(Clone, Copy, Debug)]
enum Glu {
    Plain(Activation),
    Clamped { alpha: f32, limit: f32 },
}

impl Glu {
    #[track_caller]
    fn apply(self, gate: DynTensor, up: DynTensor) -> DynTensor {
        match self {
            Self::Plain(activation) => activation.forward(&gate) * up,
            Self::Clamped { alpha, limit } => {
                let gate = gate.minimum(limit);
                (&gate * alpha).sigmoid() * gate * (up.clamp(-limit, limit) + 1.0)
            }
        }
    }
}

#[diagnostic::do_not_recommend]
impl<D: Dim, F: Dim, E: Dim> Module for MixtureOfExperts<D, F, E> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.router_name, &self.router);
        visitor.child("experts.gate_proj", &self.gate);
        visitor.child("experts.up_proj", &self.up);
        visitor.child("experts.down_proj", &self.down);
        self.shared.visit(visitor);
    }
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
        let (experts, width, intermediate_size) = (experts.get(), width.get(), intermediate_size.get());
        Self {
            router,
            router_name: "gate",
            gate: Stack::new(experts, width, intermediate_size, rng),
            up: Stack::new(experts, width, intermediate_size, rng),
            down: Stack::new(experts, intermediate_size, width, rng),
            shared: None,
            chosen,
            is_normalized: false,
            glu: Glu::Plain(Activation::Silu),
            marker: PhantomData,
        }
    }

    /// With the chosen experts' probabilities scaled to a sum of 1.
    #[must_use]
    pub fn normalized(self) -> Self {
        Self { is_normalized: true, ..self }
    }

    /// With this activation on each expert's gate, in place of SiLU.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { glu: Glu::Plain(activation), ..self }
    }

    /// With the SwiGLU of gpt-oss: `g sigmoid(alpha g) (u + 1)`, where the gate `g` is at most `limit`, and the up projection
    /// `u` is within `limit` of 0.
    ///
    /// # Panics
    /// If `limit` is not above 0.
    #[must_use]
    #[track_caller]
    pub fn clamped(self, alpha: f64, limit: f64) -> Self {
        assert!(limit > 0.0, "{LAYER}: the limit must be above 0, but is {limit}");
        Self { glu: Glu::Clamped { alpha: alpha as f32, limit: limit as f32 }, ..self }
    }

    /// With biases for the router and for the three layers of each expert, which start at 0.
    #[must_use]
    pub fn with_biases(mut self) -> Self {
        self.router.bias =
            Some(Param::new(Tensor::zeros_sized(sizes![self.router.weight.tensor().size::<0>()])));
        Self { gate: self.gate.with_bias(), up: self.up.with_bias(), down: self.down.with_bias(), ..self }
    }

    /// With one more expert that every position goes through, weighted by the sigmoid of a score of its own, as in Qwen3.5.
    #[must_use]
    pub fn with_shared_expert(self, expert: Mlp<D>, rng: &mut Rng) -> Self {
        let mut gate =
            Dense::new_sized(self.router.weight.tensor().size::<1>(), Dyn::size(1), rng).without_bias();
        gate.set_precision_rule(|_| Precision::F32);
        Self { shared: Some(SharedExpert { shared_expert: expert, shared_expert_gate: gate }), ..self }
    }

    /// With this path for its router, in place of `gate`.
    #[must_use]
    pub fn router_named(self, router_name: &'static str) -> Self {
        Self { router_name, ..self }
    }

    /// [`forward`](Forward::forward) where the router is given `to_score` in place of `x`, and each expert's result is also
    /// multiplied by its own of the `scales`, as in Gemma 4.
    ///
    /// # Panics
    /// If the two differ in their sizes, or the scales are for another number of experts.
    #[track_caller]
    pub fn forward_routed_by<S: Project<D>>(
        &self,
        x: &Tensor<S>,
        to_score: &Tensor<S>,
        scales: Option<&Tensor<Vector<E>>>,
    ) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.mix(&x.raw, &to_score.raw, scales.map(Tensor::node)))
    }

    /// The same layer, with only its width in its type.
    pub(super) fn with_dyn_sizes(self) -> MixtureOfExperts<D, Dyn, Dyn> {
        let Self { router, router_name, gate, up, down, shared, chosen, is_normalized, glu, .. } = self;
        let (router, marker) = (router.with_dyn_outputs(), PhantomData);
        MixtureOfExperts { router, router_name, gate, up, down, shared, chosen, is_normalized, glu, marker }
    }

    #[track_caller]
    fn mix(&self, x: &Raw, to_score: &Raw, scales: Option<&Node>) -> Result<Node> {
        x.has_features(LAYER, self.gate.weight.slot().shape()[1])?;
        if x.node.shape() != to_score.node.shape() {
            return x.mismatch(LAYER, to_score, "the router must be given as much as the experts");
        }
        let logits = self.router.forward(&DynTensor::wrap(to_score.node.clone())).raw.node;
        let site = std::panic::Location::caller();
        let (rows, logits) = (x.node.as_rows(), logits.as_rows());
        let experts = logits.shape()[1];
        let probabilities = logits.composite(Composite::Softmax { axis: 1 });
        let [mut weights, choices] = probabilities.sorted(1, true, self.chosen);
        if self.is_normalized {
            weights = weights.div(weights.sum(&[1]));
        }
        if let Some(scales) = scales {
            let fits = check::equal(Some(experts), Some(scales.len()), "there are # experts, but # scales");
            raw::require(LAYER, fits)?;
            weights = weights.mul(scales.gather_rows(&choices, site));
        }
        Routes { logits, probabilities, choices: choices.clone() }.note();

        // Each choice is a row, and those of one expert are neighbours.
        let Grouping { index, sources, places } = Grouping::new(&choices.reshape(&[choices.len()]));
        let inputs =
            rows.gather_rows(&sources.div(Node::constant(self.chosen as f64, &[], DType::U32)), site);
        let gate = DynTensor::wrap(self.gate.apply(&inputs, &index, experts));
        let up = DynTensor::wrap(self.up.apply(&inputs, &index, experts));
        let outputs = self.down.apply(self.glu.apply(gate, up).node(), &index, experts);
        let by_choice = outputs.gather_rows(&places.reshape(choices.shape()), site);
        let mixed = by_choice.mul(weights.unsqueeze(2)).sum(&[1]).reshape(x.node.shape());
        let Some(SharedExpert { shared_expert, shared_expert_gate }) = &self.shared else { return Ok(mixed) };
        let x = DynTensor::wrap(x.node.clone());
        Ok(mixed.add(shared_expert.forward(&x).node().mul(shared_expert_gate.forward(&x).sigmoid().node())))
    }
}

impl<S: Project<D>, D: Dim, F: Dim, E: Dim> Forward<Tensor<S>> for MixtureOfExperts<D, F, E> {
    type Output = Tensor<after!(S: Project<D> => S)>;

    #[track_caller]
    fn forward(&self, x: &Tensor<S>) -> Tensor<S> {
        const { check::require([check::features(D::SIZE, S::AXES)]) };
        Tensor::checked(self.mix(&x.raw, &x.raw, None))
    }
}
