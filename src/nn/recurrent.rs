//! The LSTM and the GRU.

use std::marker::PhantomData;
use std::panic::Location;

use super::{Dropout, init};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Cell, DType, count};
use crate::shape::{Any, At, Before, Dim, Project, Shape, Size, Sizes, Sum, Then, check};
use crate::tensor::raw::{self, Raw};
use crate::tensor::shape_error;
use crate::{DynTensor, Forward, Module, Param, Rng, Tensor, Visitor, shape};

const MAX_LAYERS: usize = 65_535;

/// [`Forwards`] or [`Bidirectional`].
pub trait Directions {
    #[doc(hidden)]
    const COUNT: usize;
    /// The width of the output, for `H` hidden units.
    type Width<H: Dim>: Dim;
}

/// From the first position to the last.
#[derive(Clone, Copy, Debug)]
pub struct Forwards;

/// That, and beside it from the last position to the first, with weights of its own.
#[derive(Clone, Copy, Debug)]
pub struct Bidirectional;

impl Directions for Forwards {
    const COUNT: usize = 1;
    type Width<H: Dim> = H;
}

impl Directions for Bidirectional {
    const COUNT: usize = 2;
    type Width<H: Dim> = Sum<H, H>;
}

/// What an [`Lstm`] or a [`Gru`] carries from one position to the next.
///
/// Each list has a tensor for each layer, from the lowest, and within a layer for each direction.
#[derive(Clone, Debug)]
pub struct RecurrentState<S: Shape> {
    /// PyTorch's `h`.
    pub hidden: Vec<Tensor<S>>,
    /// PyTorch's `c`. A GRU has none.
    pub cell: Vec<Tensor<S>>,
}

impl<S: Shape> RecurrentState<S> {
    /// The same values, through which no gradient flows.
    #[must_use]
    pub fn detach(&self) -> Self {
        let detached = |tensors: &[Tensor<S>]| tensors.iter().map(Tensor::detach).collect();
        Self { hidden: detached(&self.hidden), cell: detached(&self.cell) }
    }
}

/// The state for inputs of the shape `S`.
type StateFor<S, H> = RecurrentState<Then<Before<S, -2>, H>>;

/// An `Option<&X>`. As the type of an argument, it gives a wrong shape a message of ours.
#[diagnostic::on_unimplemented(message = "expected `None` or a reference to `{X}`, found `{Self}`")]
pub trait Optional<X> {
    /// The option.
    fn get(&self) -> Option<&X>;
}

#[diagnostic::do_not_recommend]
impl<X> Optional<X> for Option<&X> {
    fn get(&self) -> Option<&X> {
        *self
    }
}

macro_rules! layers {
    ($($(#[$doc:meta])* $layer:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// It maps `[.., length, I]` to `[.., length, H]`, as PyTorch's does with `batch_first`, and its parameters have
        /// the same names. A [`Bidirectional`] one gives `Sum<H, H>`.
        #[derive(Clone, Debug)]
        pub struct $layer<I: Dim, H: Dim, D: Directions = Forwards>(Stack, PhantomData<(I, H, D)>);

        #[diagnostic::do_not_recommend]
        impl<I: Dim, H: Dim, D: Directions> Module for $layer<I, H, D> {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                self.0.visit(visitor);
            }
        }

        impl<I: Dim, H: Dim, D: Directions> $layer<I, H, D> {
            /// `layers` of them, each on the output of the last, with weights uniform within `1 / sqrt(H)` of 0.
            ///
            /// # Panics
            /// Unless there are 1 to 65,535.
            #[track_caller]
            pub fn new(layers: usize, rng: &mut Rng) -> Self {
                const { check::require([check::all_constant("new", <shape![I, H]>::AXES)]) };
                Self::new_sized(Size::constant(), Size::constant(), layers, rng)
            }

            /// [`new`](Self::new) with run-time sizes.
            #[track_caller]
            pub fn new_sized(inputs: Size<I>, hidden: Size<H>, layers: usize, rng: &mut Rng) -> Self {
                Self(Stack::new(Cell::$layer, [inputs.get(), hidden.get()], layers, D::COUNT, rng), PhantomData)
            }

            /// In training mode, drops this share of the output of each layer but the last.
            ///
            /// # Panics
            /// If it is not between 0 and 1.
            #[must_use]
            #[track_caller]
            pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
                Self(Stack { dropout: Some(Dropout::new(rate, rng)), ..self.0 }, PhantomData)
            }

            /// The output and the last state, starting from `state`, or else from zeros.
            ///
            /// With `lengths`, each sequence ends at its own: its output is 0 from there on, what the padding holds has
            /// no effect, and the backward direction starts there. One past the axis is an error at evaluation.
            ///
            /// # Panics
            /// If `state` is not that of as many layers and directions.
            #[track_caller]
            pub fn run<S: Project<I> + At<-2>>(
                &self,
                x: &Tensor<S>,
                state: impl Optional<StateFor<S, H>>,
                lengths: impl Optional<Tensor<Before<S, -2>, u32>>,
            ) -> (Tensor<S::Projected<D::Width<H>>>, StateFor<S, H>) {
                const { check::require([check::features(I::SIZE, S::AXES)]) };
                let (state, lengths) = (state.get(), lengths.get());
                let raw = |tensors: &[Tensor<_>]| tensors.iter().map(|tensor| tensor.raw.clone()).collect();
                let typed = |nodes: Vec<Node>| nodes.into_iter().map(Tensor::wrap).collect();
                let state = state.map(|state| [raw(&state.hidden), raw(&state.cell)]);
                match shape_error::report(self.0.run(&x.raw, state, lengths.map(|lengths| &lengths.raw))) {
                    Some((y, [hidden, cell])) => (Tensor::wrap(y), RecurrentState { hidden: typed(hidden), cell: typed(cell) }),
                    None => (Tensor::stand_in(), RecurrentState { hidden: Vec::new(), cell: Vec::new() }),
                }
            }
        }

        impl<S: Project<I> + At<-2>, I: Dim, H: Dim, D: Directions> Forward<Tensor<S>> for $layer<I, H, D> {
            type Output = Tensor<S::Projected<D::Width<H>>>;

            #[track_caller]
            fn forward(&self, x: &Tensor<S>) -> Self::Output {
                self.run(x, None, None).0
            }
        }
    )*};
}

layers! {
    /// Long short-term memory.
    ///
    /// ```
    /// # use shapewise::{nn::Lstm, prelude::*};
    /// let lstm = Lstm::<Const<8>, Const<16>>::new(2, &mut Rng::new(0));
    /// let padded = Tensor::<shape![3, 10, 8]>::ones();
    /// let (_outputs, state) = lstm.run(&padded, None, Some(&Tensor::new([10, 4, 7])));
    /// let _summary: &Tensor<shape![3, 16]> = &state.hidden[1];
    /// ```
    Lstm;
    /// The gated recurrent unit.
    Gru;
}

/// One direction of one layer. The first of each pair is for the input, and the second for the hidden state.
#[derive(Clone, Debug)]
struct Weights {
    matrices: [Param<Any>; 2],
    biases: [Param<Any>; 2],
}

/// All but the types, so that it is compiled once.
#[derive(Clone, Debug)]
struct Stack {
    cell: Cell,
    /// Of each layer, those of each direction.
    layers: Vec<Vec<Weights>>,
    dropout: Option<Dropout>,
}

impl Module for Stack {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (layer, directions) in self.layers.iter().enumerate() {
            for (weights, suffix) in directions.iter().zip(["", "_reverse"]) {
                let params = weights.matrices.iter().chain(&weights.biases);
                for (param, name) in params.zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"]) {
                    visitor.child(format_args!("{name}_l{layer}{suffix}"), param);
                }
            }
        }
        visitor.child("dropout", &self.dropout);
    }
}

impl Stack {
    #[track_caller]
    fn new(
        cell: Cell,
        [inputs, hidden]: [usize; 2],
        mut layers: usize,
        directions: usize,
        rng: &mut Rng,
    ) -> Self {
        if !(1..=MAX_LAYERS).contains(&layers) {
            let problem = format_args!("there must be 1 to {MAX_LAYERS} layers, but there are {layers}");
            shape_error::report::<()>(raw::fail(cell.name(), problem));
            layers = 1;
        }
        let rows = hidden.saturating_mul(cell.gates());
        let bound = (hidden.max(1) as f32).sqrt().recip();
        let mut param = |sizes: &[usize]| Param::new(init::uniform_within(bound, Sizes::any(sizes), rng));
        let mut layer = |at: usize| {
            let inputs = if at == 0 { inputs } else { hidden.saturating_mul(directions) };
            let direction = |_| Weights {
                matrices: [inputs, hidden].map(|cols| param(&[rows, cols])),
                biases: [(); 2].map(|()| param(&[rows])),
            };
            (0..directions).map(direction).collect()
        };
        Self { cell, layers: (0..layers).map(&mut layer).collect(), dropout: None }
    }

    /// The output, and both lists of the last state. Inside, time is the first axis and the batch is one.
    #[track_caller]
    fn run(
        &self,
        input: &Raw,
        state: Option<[Vec<Raw>; 2]>,
        lengths: Option<&Raw>,
    ) -> Result<(Node, [Vec<Node>; 2])> {
        let name = self.cell.name();
        let [inputs, hidden] = self.layers[0][0].matrices.each_ref().map(|matrix| matrix.slot().shape()[1]);
        let leading = &input.node.shape()[..input.axis(name, -2)?];
        input.has_features(name, inputs)?;
        let sizes = [input.size(name, -2)?, count(leading)];
        let state_shape = [leading, &[hidden]].concat();
        let mut first_states = self.first_states(state, &state_shape)?.into_iter();

        let mut x = input.node.reshape(&[sizes[1], sizes[0], inputs]).transpose(0, 1);
        let mut is_active = Node::constant(1.0, &sizes, DType::Bool);
        if let Some(lengths) = lengths {
            if lengths.node.shape() != leading {
                return input.mismatch(name, lengths, "there must be one length for each sequence");
            }
            let lengths = lengths.node.reshape(&[sizes[1]]);
            let last = lengths.max(1.0).sub(1.0).checked_below(sizes[0].max(1), Location::caller());
            is_active = is_active.positions(0).le(last).min(lengths.gt(0.0));
        }
        let cleared =
            |x: Node| if lengths.is_some() { x.only_where(&is_active.unsqueeze(2), 0.0) } else { x };
        x = cleared(x);

        let mut last_state = [Vec::new(), Vec::new()];
        for (at, directions) in self.layers.iter().enumerate() {
            if let Some(dropout) = self.dropout.as_ref().filter(|_| at > 0) {
                x = dropout.forward(&DynTensor::<f32>::wrap(x)).raw.node;
            }
            let mut outputs = Vec::new();
            for (direction, (weights, first)) in directions.iter().zip(&mut first_states).enumerate() {
                let in_order = |x: &Node| if direction == 0 { x.clone() } else { x.flip(0) };
                let states = weights.states(self.cell, &in_order(&x), &in_order(&is_active), &first);
                outputs.push(in_order(&states.narrow(2, 0, hidden).narrow(0, 1, sizes[0])));
                for (part, list) in last_state.iter_mut().enumerate().take(self.cell.parts()) {
                    list.push(
                        states.narrow(0, sizes[0], 1).narrow(2, part * hidden, hidden).reshape(&state_shape),
                    );
                }
            }
            x = cleared(side_by_side(&outputs, 2));
        }
        Ok((x.transpose(0, 1).regroup(0..1, leading), last_state))
    }

    /// For each layer and direction, a matrix with a row for each sequence.
    #[track_caller]
    fn first_states(&self, state: Option<[Vec<Raw>; 2]>, shape: &[usize]) -> Result<Vec<Node>> {
        let name = self.cell.name();
        let needed = self.layers.len() * self.layers[0].len();
        let Some(lists) = state else {
            let zeros = Node::constant(0.0, shape, DType::F32).as_rows();
            return Ok(vec![zeros.repeat(1, self.cell.parts(), false); needed]);
        };
        let [hidden, cell] = lists.each_ref().map(Vec::len);
        let cells = needed * (self.cell.parts() - 1);
        if [hidden, cell] != [needed, cells] {
            let problem = format_args!(
                "the state needs {needed} hidden and {cells} cell tensors, but has {hidden} and {cell}"
            );
            return raw::fail(name, problem);
        }
        if let Some(other) = lists.iter().flatten().find(|tensor| tensor.node.shape() != shape) {
            return raw::fail(name, format_args!("the state needs the shape {shape:?}, but has {other}"));
        }
        let parts = |at: usize| {
            lists.iter().filter_map(|list| Some(list.get(at)?.node.as_rows())).collect::<Vec<_>>()
        };
        Ok((0..needed).map(|at| side_by_side(&parts(at), 1)).collect())
    }
}

#[track_caller]
fn side_by_side(pieces: &[Node], axis: usize) -> Node {
    if let [only] = pieces { only.clone() } else { Node::concat(&pieces.iter().collect::<Vec<_>>(), axis) }
}

impl Weights {
    #[track_caller]
    fn states(&self, cell: Cell, x: &Node, is_active: &Node, first: &Node) -> Node {
        let [of_input, of_state] = self.biases.each_ref().map(|bias| bias.tensor().raw.node);
        let bias = match cell {
            Cell::Lstm => of_input.add(of_state),
            Cell::Gru => {
                // The new gate's two biases stay apart, since the reset gate scales one of them.
                let hidden = of_input.len() / 3;
                let summed = of_input.add(&of_state).narrow(0, 0, 2 * hidden);
                let [of_state, of_input] =
                    [of_state, of_input].map(|bias| bias.narrow(0, 2 * hidden, hidden));
                Node::concat(&[&summed, &of_state, &of_input], 0)
            }
        };
        let inputs = self.matrices[0].project(x);
        Node::recurrent(cell, [self.matrices[1].tensor().node(), is_active, &inputs, &bias, first])
    }
}
