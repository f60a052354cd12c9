//! The primitives, and the composites that are defined in them.

use std::panic::Location;
use std::sync::Arc;

use super::{
    Attention, Cell, ConvPass, Convolution, Dims, Encoding, Numerical, Pages, Pool, ProductTypes,
    Requirement, Slidings, Strides, View,
};

/// A line of source.
pub type Site = &'static Location<'static>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Data in memory. Its offset is a run-time argument.
    Input(Strides),
    /// One value everywhere, as `Scalar::encode` writes it.
    Const(u64),
    /// One value everywhere, given at run time so that changing it compiles nothing.
    Scalar,
    /// Each element's position in row-major order.
    Iota,
    /// Inputs broadcast by NumPy's rules.
    Map(Elementwise),
    /// Over axes in increasing order, which remain with size 1.
    Reduce(Reduction, Dims),
    View(View),
    /// The adjoint of a slice or an unfolding: zeros, with each element added where the view would read it.
    ViewAdjoint(View),
    /// The sum of any number of inputs of one shape. An input that is a `ViewAdjoint` costs only its own elements.
    AddN,
    Concat {
        axis: usize,
    },
    /// `[.., m, k] x [.., k, n]`, with equal leading axes.
    Matmul(ProductTypes),
    /// The f32 values that blocks `[.., blocks, bytes]` stand for.
    Decode(Encoding),
    /// `(source, index)`: the index has the result's shape and picks along `axis`.
    Gather {
        axis: usize,
    },
    /// `(base, index, values)`: the reverse of a gather. Without a reduction, the last of repeated indices wins.
    Scatter {
        axis: usize,
        reduce: Option<Reduction>,
    },
    /// `(base, values)`: the base with the values in place of its own along `axis`, from a run-time start.
    Overwrite {
        axis: usize,
    },
    /// `(factors, terms)` of one shape `[outer, steps, inner]`: `h[t] = factors[t] h[t - 1] + terms[t]`, from 0.
    Recurrence,
    CumSum {
        axis: usize,
    },
    /// Stable, with NaN as the greatest value. The result may be shorter along `axis`, and then has the first positions.
    ArgSort {
        axis: usize,
        descending: bool,
    },
    /// An FFT or a factorization, which every device runs on the host.
    Numerical(Numerical),
    /// A user's function of its inputs, which is a run-time argument.
    Host,
    /// Its input, or an error if that is not finite.
    RequireFinite,
    /// Its boolean input, or an error if that is true, which says that the requirement is not met.
    Check(Requirement),
    /// Its input under a new identity.
    Alias,
    /// Its input, with no gradient.
    Detach,
    /// Its input, which the compiler may not recognise as such.
    Fence,
    /// Its input. The backward pass rebuilds the nodes from the argument's id on.
    Recompute,
    Composite(Composite),
    /// A tuple: what its body makes of the inputs, step by step.
    ForLoop(Arc<super::ForLoop>),
    /// One of the results of a tuple: an op that has several. Nothing else reads a tuple, and none is ever evaluated.
    Output(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Elementwise {
    Unary(Unary),
    Binary(Binary),
    /// `(condition, yes, no)`
    Select,
    Cast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Exp,
    Log,
    Log1p,
    Sqrt,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Round,
}

/// `Max` and `Min` pass NaN on, and are "or" and "and" on booleans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// With the sign of the dividend, as Rust's `%`.
    Rem,
    Pow,
    Atan2,
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    /// A keyed hash of a `u32`: the source of all randomness.
    Hash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

/// An op with its own gradient rule or kernel. `graph::composite` defines each in primitives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Composite {
    Relu,
    Sigmoid,
    Softplus,
    Expm1,
    GeluTanh,
    /// `gelu_tanh(x) / x`, which the gradient is written in.
    GeluGate,
    /// The derivative of `gelu_tanh`.
    GeluSlope,
    /// `(x, weights, bias)` of bf16, as for `Linear`, and perhaps without the bias. A tuple of bf16: `gelu_tanh` of the layer's result,
    /// and that result. Only mixed precision makes these two ops, after the gradients are taken.
    GeluLinear {
        transposed: bool,
    },
    /// `(dy, weights, GELU's input)` of bf16: the product times GELU's derivative, in bf16.
    GeluLinearGrad {
        transposed: bool,
    },
    Softmax {
        axis: usize,
    },
    LogSoftmax {
        axis: usize,
    },
    /// `1 / sqrt(variance + eps)` over `axes`, with `eps` as the bits of an f64.
    InverseStd {
        axes: Dims,
        eps: u64,
    },
    /// Zero mean and unit variance over `axes`.
    Standardize {
        axes: Dims,
        eps: u64,
    },
    /// `(x, weight, bias, mean, variance)`: batch normalization by given statistics. The last four are vectors along
    /// the axis 1 of `x`.
    BatchNorm {
        eps: u64,
    },
    /// `(logits, classes)`: one loss a row. Classes and result have a last axis of 1.
    CrossEntropy,
    /// A tuple: the result, and `[.., queries, 2]` with each softmax's shift and the sum of its powers. Those make up
    /// the log-sum-exp, which as one number would round away the sum beside a large shift.
    Attention(Attention),
    /// A tuple: the gradients of the queries, the keys and the values. See `Attention::GRAD_INPUTS`.
    AttentionGrad(Attention),
    /// Causal attention to the keys and values in a paged cache: see [`PagedInputs`](super::PagedInputs). Of the options, the
    /// scale, the window, the soft cap, the sinks and the bias count. The result is `[batch, queries, heads, value dim]`.
    PagedAttention(Attention),
    /// `(pages, rows [n, kv heads, head dim] of f32, slots [n] of u32)`: the pages with each row rounded into its slot, which is
    /// `page * PAGE + position`. A slot out of range is skipped, and the others are distinct.
    ///
    /// The slots must hold nothing that is still needed: in donated pages they are written even if the run then fails.
    WritePages(Pages),
    /// `(x, weights)`: `[.., k]` times a matrix `[k, n]`, or `[n, k]` if transposed, in f32. The matrix is kept in any
    /// floats or in an encoding, and has a gradient only in f32.
    Linear {
        transposed: bool,
        encoding: Option<Encoding>,
    },
    /// `(x, weights, index [rows])`: each row times the matrix `[n, k]` that its u32 names, or its transpose, in f32. The weights
    /// hold the `matrices` one below the other. The indices are in rising order, and below that number.
    RoutedLinear {
        matrices: usize,
        transposed: bool,
        encoding: Option<Encoding>,
    },
    /// `(dy [rows, n], x [rows, k], index [rows])`: the gradient `[matrices n, k]` of those weights, in f32. Each matrix is the
    /// transpose of `dy` times `x`, over the rows that have chosen it.
    RoutedWeightGrad {
        matrices: usize,
    },
    /// The weight is `[outputs, inputs / groups, kernel..]`.
    Convolution(ConvPass, Convolution, ProductTypes),
    /// A max pool is a tuple: the maxima, and their [`winners`](super::winners).
    Pool(Pool, Slidings),
    /// The gradient of a pool's input from that of its result, and for a max pool from the winners.
    PoolGrad(Pool, Slidings),
    /// `(weight [gates h, h], is_active [steps, batch], inputs [steps, batch, gates h], bias [4 h], state [batch, parts h])`,
    /// where the inputs are already multiplied by their weights. A row that is not active keeps its state.
    /// A tuple: the states `[steps + 1, batch, parts h]` from the given one on, and the gates `[steps, batch, 4 h]`.
    Recurrent(Cell),
    /// `(weight, is_active, states, gates, the states' gradient)`. A tuple: the gradient of what is added to each bias,
    /// which is like the gates, and that of the first state.
    RecurrentGrad(Cell),
    /// `(table [n, width], index [i])`: the rows `[i, width]`. An index out of range fails at the argument's line.
    GatherRows,
    /// `(base [n, width], index [i], rows [i, width])`: the reverse. Without `add`, the last of repeated indices wins.
    ScatterRows {
        add: bool,
    },
    /// Its first input, which was computed from the others. A user's rule gives their gradients.
    Custom,
}

/// What an op is told at run time, outside the plan's key.
#[derive(Clone, Copy, Debug)]
pub enum Arg {
    /// A scalar's value, a slice's start, an input's offset or the number of a host kernel.
    Bits(u64),
    /// The line to blame for an index out of range.
    Site(Site),
    /// Stands for a composite's own argument in its definition.
    Inherited,
}

impl Arg {
    pub fn bits(self) -> u64 {
        let Self::Bits(bits) = self else { unreachable!("{self:?} is not a number") };
        bits
    }

    pub fn site(self) -> Site {
        let Self::Site(site) = self else { unreachable!("{self:?} is not a location") };
        site
    }
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }
}

impl Composite {
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Relu
                | Self::Sigmoid
                | Self::Softplus
                | Self::Expm1
                | Self::GeluTanh
                | Self::GeluGate
                | Self::GeluSlope
                | Self::BatchNorm { .. }
                | Self::Custom
        )
    }
}

impl Reduction {
    pub fn combiner(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Prod => Binary::Mul,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }
}

impl Elementwise {
    /// Roughly how many vector instructions it takes.
    pub fn cost(self) -> usize {
        use Unary::{Cos, Erf, Exp, Log, Log1p, Sin, Sqrt, Tanh};
        match self {
            Self::Unary(Exp | Log | Log1p | Sin | Cos | Tanh | Erf)
            | Self::Binary(Binary::Pow | Binary::Atan2) => 16,
            Self::Binary(Binary::Hash | Binary::Rem) => 10,
            Self::Unary(Sqrt) | Self::Binary(Binary::Div) => 4,
            _ => 1,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Unary(op) => snake_case(op),
            Self::Binary(op) => snake_case(op),
            other => snake_case(other),
        }
    }
}

impl Op {
    /// A short name for graph listings and profiles.
    pub fn name(&self) -> String {
        match self {
            Self::Map(op) => op.name(),
            Self::Reduce(op, _) => snake_case(op),
            Self::View(view) => snake_case(view),
            Self::Check(_) => "check".to_owned(),
            Self::ForLoop(_) => "scan".to_owned(),
            Self::Numerical(op) => op.name().to_owned(),
            Self::Composite(Composite::Linear { .. }) => "matmul".to_owned(),
            Self::Composite(Composite::Convolution(pass, ..)) => pass.name().to_owned(),
            Self::Composite(Composite::Pool(pool, _)) => pool.name().to_owned(),
            Self::Composite(Composite::PoolGrad(pool, _)) => format!("{}_grad", pool.name()),
            Self::Composite(Composite::Recurrent(cell)) => cell.name().to_owned(),
            Self::Composite(Composite::RecurrentGrad(cell)) => format!("{}_grad", cell.name()),
            Self::Composite(op) => snake_case(op),
            other => snake_case(other),
        }
    }

    /// Whether it has several results. A composite is then of the first one's type.
    pub fn is_tuple(&self) -> bool {
        if let Self::ForLoop(_) = self {
            return true;
        }
        use Composite::{Attention, AttentionGrad, Recurrent, RecurrentGrad};
        matches!(
            self,
            Self::Composite(
                Attention(_)
                    | AttentionGrad(_)
                    | Recurrent(_)
                    | RecurrentGrad(_)
                    | Composite::Pool(Pool::Max, _)
                    | Composite::GeluLinear { .. }
            )
        )
    }

    pub fn takes_argument(&self) -> bool {
        match self {
            Self::View(view) | Self::ViewAdjoint(view) => matches!(view, View::Slice { .. }),
            Self::Composite(op) => matches!(
                op,
                Composite::GatherRows
                    | Composite::ScatterRows { .. }
                    | Composite::PagedAttention(_)
                    | Composite::WritePages(_)
            ),
            Self::Gather { .. } | Self::Scatter { .. } | Self::Overwrite { .. } | Self::Check(_) => true,
            Self::ForLoop(_) => true,
            other => matches!(other, Self::Input(_) | Self::Scalar | Self::Host | Self::Recompute),
        }
    }

    /// Whether the result is the first input, unchanged.
    pub fn is_identity(&self) -> bool {
        matches!(self, Self::Alias | Self::Detach | Self::Recompute | Self::Fence)
    }
}

/// The name of an enum's variant, in snake case.
fn snake_case(variant: impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{variant:?}").chars().take_while(char::is_ascii_alphanumeric) {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}
