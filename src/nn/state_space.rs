//! The layers of Mamba: a causal convolution, and the selective scan.

use super::{Matrix, Vector, init};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Op;
use crate::shape::describe::Settings;
use crate::shape::{Dim, Dyn, One, Project, ScanInput, Shape, Size, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{Module, Param, Rng, Tensor, autodiff, shape, sizes};

type Filters<C, K> = shape![C, One, K];

/// A convolution of each of `C` channels over its last `K` positions: `[.., length, C] -> [.., length, C]`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct CausalConv1d<C: Dim, K: Dim> {
    /// In the layout of PyTorch's `Conv1d` with a group for each channel.
    pub weight: Param<Filters<C, K>>,
    /// `None` for a layer without one.
    pub bias: Option<Param<Vector<C>>>,
}

impl<C: Dim, K: Dim> CausalConv1d<C, K> {
    /// With weights and biases uniform within `1 / sqrt(K)` of 0, as in PyTorch.
    pub fn new(rng: &mut Rng) -> Self {
        const { check::require([check::all_constant("new", <Filters<C, K>>::AXES)]) };
        Self::new_sized(Size::constant(), Size::constant(), rng)
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(channels: Size<C>, kernel: Size<K>, rng: &mut Rng) -> Self {
        let (weight, bias) = init::as_in_pytorch(sizes![channels, 1, kernel], channels, rng);
        Self { weight, bias: Some(bias) }
    }

    /// `past` holds the `K - 1` inputs before `x`, or `None` for zeros, and is replaced by the last ones now.
    #[track_caller]
    pub fn forward_cached<P: Shape, L: Dim, W: Dim>(
        &self,
        x: &Tensor<shape![..P, L, W]>,
        past: &mut Option<Tensor<shape![..P, Dyn, C]>>,
    ) -> Tensor<shape![..P, L, C]>
    where
        shape![W]: Project<C>,
    {
        const { check::require([check::features(C::SIZE, <shape![W]>::AXES)]) };
        let results = convolve(&x.raw, past.as_ref().map(|past| &past.raw), self.weight.tensor().node());
        let Some((y, last)) = shape_error::report(results) else { return Tensor::stand_in() };
        *past = Some(Tensor::wrap(last));
        Tensor::wrap(self.bias.iter().fold(y, |y, bias| y.add(bias.tensor().node())))
    }
}

#[track_caller]
fn convolve(x: &Raw, past: Option<&Raw>, weight: &Node) -> Result<(Node, Node)> {
    const LAYER: &str = "CausalConv1d";
    let axis = x.axis(LAYER, -2)?;
    let length = x.size(LAYER, -2)?;
    let channels = weight.shape()[0];
    let kernel = weight.shape()[2];
    x.has_features(LAYER, channels)?;
    raw::require(LAYER, check::window(None, Some(kernel), Settings::new(1, 0, 1)))?;
    let zeros = Node::constant(0.0, &x.node.resized(axis, kernel - 1), x.node.dtype());
    if let Some(past) = past.filter(|past| past.node.shape() != zeros.shape()) {
        return past.mismatch(
            LAYER,
            x,
            "the past must have one position fewer than the kernel, and the input's other sizes",
        );
    }
    let padded = Node::concat(&[past.map_or(&zeros, |past| &past.node), &x.node], axis);
    // Copied by tap, so that each is read along the channels.
    let taps = weight.reshape(&[channels, kernel]).t().reshape(&[kernel * channels]);
    let term = |tap: usize| padded.narrow(axis, tap, length).mul(taps.narrow(0, tap * channels, channels));
    Ok((
        (1..kernel).fold(term(0), |sum, tap| sum.add(term(tap))),
        padded.narrow(axis, length, kernel - 1).copied(),
    ))
}

/// The selective scan over `C` channels, each with a state of `N`.
///
/// With `A = -exp(A_log)`, a state goes `h = exp(step A) h + step B x`, and gives `y = C h + D x`.
#[derive(Module, Clone, Debug)]
#[non_exhaustive]
pub struct SelectiveScan<C: Dim, N: Dim> {
    /// The logarithm of how fast each part of each state fades.
    #[module(rename = "A_log")]
    pub a_log: Param<Matrix<C, N>>,
    /// How much of the input passes straight through.
    #[module(rename = "D")]
    pub d: Param<Vector<C>>,
}

impl<C: Dim, N: Dim> SelectiveScan<C, N> {
    /// With rates of 1 to `N` in each channel, and a `D` of 1.
    #[allow(clippy::new_without_default, reason = "layers are made in one way")]
    pub fn new() -> Self {
        const { check::require([check::all_constant("new", <Matrix<C, N>>::AXES)]) };
        Self::new_sized(Size::constant(), Size::constant())
    }

    /// [`new`](Self::new) with run-time sizes.
    pub fn new_sized(channels: Size<C>, state: Size<N>) -> Self {
        let rates = Tensor::ones_sized(sizes![channels, state]).cumsum::<-1>();
        Self { a_log: Param::new(rates.log()), d: Param::new(Tensor::ones_sized(sizes![channels])) }
    }

    /// Scans `x` with a step size for each of its elements, and a `B` and a `C` for each position.
    ///
    /// `state` is that before `x`, or `None` for zeros, and is replaced by that after it. The states in between are
    /// held for 64 positions at a time, in the backward pass too.
    #[track_caller]
    pub fn forward_cached<P: Shape, L: Dim, W: Dim, Steps: Shape, ByState: Shape>(
        &self,
        x: &Tensor<shape![..P, L, W]>,
        steps: &Tensor<Steps>,
        [b, c]: [&Tensor<ByState>; 2],
        state: &mut Option<Tensor<shape![..P, C, N]>>,
    ) -> Tensor<shape![..P, L, C]>
    where
        shape![W]: Project<C>,
        shape![..P, L, C]: ScanInput<Steps>,
        shape![..P, L, N]: ScanInput<ByState>,
    {
        const {
            check::require([
                check::features(C::SIZE, <shape![W]>::AXES),
                check::same_shape(<shape![..P, L, C]>::AXES, Steps::AXES),
                check::same_shape(<shape![..P, L, N]>::AXES, ByState::AXES),
            ])
        };
        let rates = (-self.a_log.tensor().exp()).raw;
        let results =
            scan([&x.raw, &steps.raw, &b.raw, &c.raw], &rates.node, state.as_ref().map(|state| &state.raw));
        let Some((y, last)) = shape_error::report(results) else { return Tensor::stand_in() };
        *state = Some(Tensor::wrap(last));
        Tensor::wrap(y.add(x.node().mul(self.d.tensor().node())))
    }
}

#[track_caller]
fn scan(inputs @ [x, ..]: [&Raw; 4], rates: &Node, state: Option<&Raw>) -> Result<(Node, Node)> {
    const LAYER: &str = "SelectiveScan";
    const CHUNK: usize = 64;
    let axis = x.axis(LAYER, -2)?;
    let length = x.size(LAYER, -2)?;
    let size = rates.shape()[1];
    x.has_features(LAYER, rates.shape()[0])?;
    let zeros = Node::constant(0.0, &[&x.node.shape()[..axis], rates.shape()].concat(), rates.dtype());
    let by_state = x.node.resized(axis + 1, size);
    for (input, shape) in
        inputs[1..].iter().copied().chain(state).zip([x.node.shape(), &by_state, &by_state, zeros.shape()])
    {
        if input.node.shape() != shape {
            return x.mismatch(LAYER, input, format_args!("the second must be {shape:?}"));
        }
    }
    let mut state = state.map_or(zeros, |state| state.node.clone());
    let mut outputs = vec![x.node.narrow(axis, 0, 0)];
    // Under names of their own, the chunks tile each input, and so their gradients are joined and not added.
    let inputs = inputs.map(|input| input.node.then(Op::Alias));
    let chunk =
        |start: usize| inputs.each_ref().map(|input| input.narrow(axis, start, CHUNK.min(length - start)));
    let chunks = (0..length).step_by(CHUNK).map(chunk);
    for [x, steps, b, c] in chunks {
        let start = Node::fresh_id();
        let fading = steps.unsqueeze(axis + 2).mul(rates).exp();
        let news = steps.mul(x).unsqueeze(axis + 2).mul(b.unsqueeze(axis + 1));
        let carried = fading.mul(state.unsqueeze(axis)).add(&news);
        let states = match fading.shape()[axis] {
            1 => carried,
            _ => fading.recurrence(&carried.only_where(&fading.positions(axis).eq(0.0), &news), axis),
        };
        let y = states.mul(c.unsqueeze(axis + 1)).sum(&[axis + 2]).squeeze(&[axis + 2]);
        let last = states.narrow(axis, states.shape()[axis] - 1, 1).squeeze(&[axis]).copied();
        outputs.push(autodiff::recomputed(&y, start));
        state = autodiff::recomputed(&last, start);
    }
    let y = if outputs.len() == 2 {
        outputs.swap_remove(1)
    } else {
        Node::concat(&outputs.iter().collect::<Vec<_>>(), axis)
    };
    Ok((y, state.kept_once_computed()))
}
