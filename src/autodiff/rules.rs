//! The gradient of each op. The matches are exhaustive, so a new op does not compile without a rule.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::pull_back;
use crate::graph::{Node, Weights, attention, composite};
use crate::ir::{Arg, Numerical, Site, View, inverse_permutation, winners};
use crate::ir::{
    Binary, Cell, Composite, ConvPass, Convolution, DType, Dims, Elementwise, Op, Pool, Reduction, Unary,
};

/// The gradient of `inputs[which]`, given that of the result `y`. `None` stands for zero, where that is the
/// true derivative. The caller sums over the axes along which the input was broadcast.
pub(super) fn gradient(y: &Node, inputs: &[&Node], which: usize, dy: &Node) -> Option<Node> {
    let x = inputs[which];
    Some(match *y.op() {
        Op::Map(Elementwise::Unary(op)) => unary(op, x, y, dy)?,
        Op::Map(Elementwise::Binary(op)) => binary(op, [inputs[0], inputs[1]], which == 0, y, dy),
        Op::Map(Elementwise::Select) if which == 1 => dy.only_where(inputs[0], 0.0),
        Op::Map(Elementwise::Select) => dy.except_where(inputs[0], 0.0),
        Op::Map(Elementwise::Cast) => dy.cast(x.dtype()),
        Op::Reduce(Reduction::Sum, _) => dy.expand(x.shape()),
        Op::Reduce(Reduction::Prod, ref axes) => dy.mul(product_of_others(x, axes)),
        Op::Reduce(Reduction::Max | Reduction::Min, ref axes) => {
            let winners = x.attains(y);
            dy.div(winners.cast(x.dtype()).sum(axes)).only_where(&winners, 0.0)
        }
        Op::View(View::Reshape) => dy.reshape(x.shape()),
        Op::View(View::Permute(ref order)) => {
            dy.permute(&inverse_permutation(&order.iter().map(|&axis| axis.into()).collect::<Dims>()))
        }
        Op::View(ref view @ (View::Slice { .. } | View::Narrow { .. } | View::Unfold { .. })) => {
            dy.view_adjoint(view.clone(), x.shape(), y.arg())
        }
        Op::ViewAdjoint(ref view) => dy.view(view.clone(), x.shape(), y.arg()),
        Op::View(View::Expand) | Op::AddN | Op::Alias | Op::Fence | Op::RequireFinite => dy.clone(),
        Op::Matmul(_) => matmul([inputs[0], inputs[1]], which == 0, dy),
        Op::Gather { axis } => x.zeros_like().scatter(axis, inputs[1], dy, Some(Reduction::Sum), site_of(y)),
        Op::Scatter { axis, reduce } => {
            scatter(axis, reduce, [inputs[0], inputs[1], inputs[2]], which == 0, y, dy)
        }
        Op::Overwrite { axis } => {
            let start = y.arg().expect("an overwrite has a start").bits() as usize;
            match which {
                0 => dy.overwrite(axis, start, &inputs[1].zeros_like()),
                _ => dy.narrow(axis, start, x.shape()[axis]),
            }
        }
        Op::Recurrence => {
            // The same recurrence, backwards in time.
            let d_terms = inputs[0].flip(1).delayed(1).recurrence(&dy.flip(1), 1).flip(1);
            if which == 0 { d_terms.mul(y.delayed(1)) } else { d_terms }
        }
        // The gradient goes to the matrix, and not to its factors.
        Op::Numerical(Numerical::Solve { .. } | Numerical::Slogdet { .. }) if which == 0 => return None,
        Op::Numerical(op) => super::numerical::gradient(op, y, inputs, which, dy),
        Op::CumSum { axis } => dy.flip(axis).cumsum(axis).flip(axis),
        Op::Composite(ref op) => of_composite(op, y, inputs, which, dy)?,
        Op::Concat { .. } | Op::Recompute | Op::Output(_) | Op::ForLoop(_) => {
            unreachable!("the reverse walk handles all of their inputs at once")
        }
        Op::Input(_)
        | Op::Const(_)
        | Op::Scalar
        | Op::Iota
        | Op::ArgSort { .. }
        | Op::Host
        | Op::Check(_)
        | Op::Detach
        | Op::Decode(_) => {
            unreachable!("the reverse walk stops at {}", y.op().name())
        }
    })
}

fn site_of(y: &Node) -> Site {
    y.arg().expect("an indexing op knows its line").site()
}

fn scatter(
    axis: usize,
    reduce: Option<Reduction>,
    [base, index, values]: [&Node; 3],
    of_base: bool,
    y: &Node,
    dy: &Node,
) -> Node {
    let site = site_of(y);
    let at_index = |x: &Node| x.gather(axis, index, site);
    match reduce {
        Some(Reduction::Sum) if of_base => dy.clone(),
        Some(Reduction::Sum) => at_index(dy),
        Some(Reduction::Max | Reduction::Min) => {
            let base_wins = base.attains(y);
            let value_wins = values.attains(&at_index(y));
            let [ties, more] = [&base_wins, &value_wins].map(|wins| wins.cast(dy.dtype()));
            let share = dy.div(ties.scatter(axis, index, &more, Some(Reduction::Sum), site));
            if of_base {
                share.only_where(&base_wins, 0.0)
            } else {
                at_index(&share).only_where(&value_wins, 0.0)
            }
        }
        Some(Reduction::Prod) => unreachable!("no op scatters products"),
        None if of_base => dy.scatter(axis, index, &values.zeros_like(), None, site),
        None => {
            // Of the values with one index, only the last reached the result.
            let positions = values.positions(axis).expand(values.shape());
            let winners =
                Node::constant(0.0, y.shape(), DType::U32).scatter(axis, index, &positions, None, site);
            at_index(dy).only_where(&at_index(&winners).eq(positions), 0.0)
        }
    }
}

fn unary(op: Unary, x: &Node, y: &Node, dy: &Node) -> Option<Node> {
    Some(match op {
        Unary::Neg => dy.neg(),
        Unary::Abs => dy.mul(x.sign()),
        Unary::Exp => dy.mul(y),
        Unary::Log => dy.div(x),
        Unary::Log1p => dy.div(x.add(1.0)),
        Unary::Sqrt => dy.div(y.add(y)),
        Unary::Sin => dy.mul(x.cos()),
        Unary::Cos => dy.mul(x.sin()).neg(),
        Unary::Tanh => dy.mul(y.square().rsub(1.0)),
        Unary::Erf => dy.mul(x.square().neg().exp().mul(FRAC_2_SQRT_PI)),
        Unary::Floor | Unary::Round => return None,
    })
}

fn binary(op: Binary, [a, b]: [&Node; 2], of_a: bool, y: &Node, dy: &Node) -> Node {
    let (own, other) = if of_a { (a, b) } else { (b, a) };
    match op {
        Binary::Add => dy.clone(),
        Binary::Sub if of_a => dy.clone(),
        Binary::Sub => dy.neg(),
        Binary::Mul => dy.mul(other),
        Binary::Div if of_a => dy.div(b),
        // Through `y`, because `b * b` can overflow.
        Binary::Div => dy.div(b).mul(y).neg(),
        Binary::Rem if of_a => dy.clone(),
        Binary::Rem => dy.mul(y.sub(a).div(b).unary(Unary::Round)),
        Binary::Atan2 => {
            let squares = a.widened().square().add(b.widened().square());
            let slope = other.in_wide_type(|other| other.div(squares.except_where(&squares.eq(0.0), 1.0)));
            dy.mul(if of_a { slope } else { slope.neg() })
        }
        // The exceptions go inside the power and the logarithm, where they keep higher derivatives finite too.
        Binary::Pow if of_a => dy.mul(b.mul(a.pow(b.sub(1.0).except_where(&b.eq(0.0).min(a.eq(0.0)), 0.0)))),
        Binary::Pow => dy.mul(y.mul(a.except_where(&a.eq(0.0).min(b.lt(0.0).not()), 1.0).log())),
        Binary::Max | Binary::Min => {
            let loses = if op == Binary::Max { own.lt(other) } else { other.lt(own) };
            dy.except_where(&a.eq(b), dy.mul(0.5)).except_where(&loses, 0.0)
        }
        Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le | Binary::Hash => {
            unreachable!("{op:?} gives no floats")
        }
    }
}

/// An operand that is a transposed view gets a transposed gradient, so that what it views gets a dense one.
fn matmul([a, b]: [&Node; 2], of_a: bool, dy: &Node) -> Node {
    let is_transposed = |x: &Node| matches!(x.op(), Op::View(View::Permute(order)) if usize::from(order[x.rank() - 2]) == x.rank() - 1);
    match of_a {
        true if is_transposed(a) => b.matmul(&dy.t()).t(),
        true => dy.matmul(&b.t()),
        false if is_transposed(b) => dy.t().matmul(a).t(),
        false => a.t().matmul(dy),
    }
}

/// For each element, the product of the others over `axes`. It never divides, so zeros need no exception.
fn product_of_others(x: &Node, axes: &[usize]) -> Node {
    let axis = x.rank() - axes.len();
    let len = x.count_over(axes);
    let one = Node::constant(1.0, &[], x.dtype());
    let shifted = |x: &Node, by: usize| x.pad(axis, by, 0, &one).narrow(axis, 0, len);
    let product_before = |x: &Node| {
        let distances = (0..len.next_power_of_two().ilog2()).map(|power| 1 << power);
        distances.fold(shifted(x, 1), |products, distance| products.mul(shifted(&products, distance)))
    };
    let order: Dims = (0..x.rank()).filter(|kept| !axes.contains(kept)).chain(axes.iter().copied()).collect();
    let moved = x.permute(&order);
    let line = moved.regroup(axis..x.rank(), &[len]);
    let products = product_before(&line).mul(product_before(&line.flip(axis)).flip(axis));
    products.reshape(moved.shape()).permute(&inverse_permutation(&order))
}

fn of_composite(op: &Composite, y: &Node, inputs: &[&Node], which: usize, dy: &Node) -> Option<Node> {
    let x = inputs[0];
    let last = x.rank().saturating_sub(1);
    Some(match *op {
        // From the result, which the next layer keeps anyway.
        Composite::Relu => dy.except_where(&y.le(0.0), 0.0),
        Composite::Custom => unreachable!("the reverse walk handles all of its inputs at once"),
        Composite::Linear { transposed, encoding } if which == 0 => {
            Weights { node: inputs[1].clone(), encoding }.product(dy, !transposed)
        }
        Composite::Linear { transposed: true, .. } => dy.as_rows().t().matmul(&x.as_rows()),
        Composite::Linear { transposed: false, .. } => x.as_rows().t().matmul(&dy.as_rows()),
        Composite::RoutedLinear { matrices, transposed, encoding } if which == 0 => {
            Weights { node: inputs[1].clone(), encoding }.routed_product(dy, inputs[2], matrices, !transposed)
        }
        Composite::RoutedLinear { matrices, transposed: true, .. } => {
            dy.routed_weight_gradient(x, inputs[2], matrices)
        }
        Composite::RoutedLinear { matrices, .. } => x.routed_weight_gradient(dy, inputs[2], matrices),
        Composite::RoutedWeightGrad { matrices } => {
            let weights = Weights { node: dy.clone(), encoding: None };
            weights.routed_product(inputs[1 - which], inputs[2], matrices, which == 0)
        }
        Composite::Sigmoid => dy.mul(y.mul(y.rsub(1.0))),
        Composite::Softplus => dy.mul(x.composite(Composite::Sigmoid)),
        Composite::Expm1 => dy.mul(x.exp()),
        Composite::GeluTanh => dy.mul(x.then(Op::Composite(Composite::GeluSlope))),
        Composite::GeluLinear { .. } | Composite::GeluLinearGrad { .. } => {
            unreachable!("no graph has {op:?}")
        }
        Composite::GeluGate => {
            let (linear, cubic) = composite::gelu_coefficients();
            dy.mul(y.mul(y.rsub(1.0))).mul(x.square().mul(3.0 * cubic).add(linear))
        }
        Composite::Softmax { axis } => y.mul(dy.sub(dy.mul(y).sum(&[axis]))),
        Composite::LogSoftmax { axis } => dy.sub(y.exp().mul(dy.sum(&[axis]))),
        Composite::InverseStd { ref axes, eps } => {
            x.standardize(axes, f64::from_bits(eps)).mul(dy.mul(y.square()).div(-(x.count_over(axes) as f64)))
        }
        Composite::Standardize { ref axes, eps } => {
            let mean = dy.mean(axes);
            let along_y = dy.mul(y).mean(axes);
            dy.sub(mean)
                .sub(y.mul(along_y))
                .mul(x.composite(Composite::InverseStd { axes: axes.clone(), eps }))
        }
        Composite::CrossEntropy => {
            let is_class = x.positions(last).eq(inputs[1]).cast(x.dtype());
            composite::class_probabilities(x).sub(is_class).mul(dy)
        }
        Composite::Convolution(pass, ref geometry, _) => {
            convolution(pass, geometry, [x, inputs[1], dy], which)
        }
        Composite::Pool(Pool::Average, ref slidings) => {
            dy.then(Op::Composite(Composite::PoolGrad(Pool::Average, slidings.clone())))
        }
        Composite::PoolGrad(..) | Composite::BatchNorm { .. } | Composite::GeluSlope => {
            by_definition(op, 0, inputs, which, dy, None)?
        }
        Composite::PagedAttention(_) | Composite::WritePages(_) => {
            by_definition(op, 0, inputs, which, dy, y.arg())?
        }
        Composite::GatherRows => x.zeros_like().scatter_rows(inputs[1], dy, true, site_of(y)),
        Composite::ScatterRows { add: true } if which == 0 => dy.clone(),
        Composite::ScatterRows { add: true } => dy.gather_rows(inputs[1], site_of(y)),
        Composite::ScatterRows { .. } if which == 0 => {
            dy.scatter_rows(inputs[1], &inputs[2].zeros_like(), false, site_of(y))
        }
        Composite::ScatterRows { .. } => {
            // Of the rows with one index, only the last reached the result.
            let index = inputs[1];
            let positions = inputs[2].positions(0);
            let zeros = Node::constant(0.0, &y.resized(1, 1), DType::U32);
            let winners =
                zeros.scatter_rows(index, &positions, false, site_of(y)).gather_rows(index, site_of(y));
            dy.gather_rows(index, site_of(y)).only_where(&winners.eq(positions), 0.0)
        }
        Composite::Attention(_)
        | Composite::AttentionGrad(_)
        | Composite::Pool(Pool::Max, _)
        | Composite::Recurrent(_)
        | Composite::RecurrentGrad(_) => {
            unreachable!("a tuple has its rule in `of_output`")
        }
    })
}

/// `tensors` are the two operands, and the gradient of the result in its place.
fn convolution(pass: ConvPass, geometry: &Convolution, tensors: [&Node; 3], which: usize) -> Node {
    let [input, weight, output] = pass.roles(tensors);
    match pass.roles([0, 1, 2]).map(|position| position == which) {
        [true, _, _] => output.convolution(weight, ConvPass::InputGrad, geometry),
        [_, true, _] => input.convolution(output, ConvPass::WeightGrad, geometry),
        _ => input.convolution(weight, ConvPass::Forward, geometry),
    }
}

/// The result `y` of a tuple.
pub(super) struct Output<'a> {
    pub tuple: &'a Node,
    pub index: usize,
    pub y: &'a Node,
}

/// The gradients of those of a tuple's `inputs` that are `wanted`, each with its position.
///
/// A pool's winners never get a gradient. Attention's softmaxes do beside sinks, and a cell's gates in a second derivative.
pub(super) fn of_output(output: Output, inputs: &[&Node], wanted: &[bool], dy: &Node) -> Vec<(usize, Node)> {
    let Output { tuple, index, y } = output;
    let wanted = (0..inputs.len()).filter(|&which| wanted[which]);
    match tuple.op() {
        Op::Composite(op @ Composite::Pool(_, slidings)) if slidings.taps() > winners::MAX_TAPS => {
            by_definition(op, 0, inputs, 0, dy, None).map(|gradient| (0, gradient)).into_iter().collect()
        }
        Op::Composite(Composite::Pool(pool, slidings)) => {
            vec![(
                0,
                Node::new(
                    Op::Composite(Composite::PoolGrad(*pool, slidings.clone())),
                    &[dy, &tuple.output(1)],
                ),
            )]
        }
        Op::Composite(op @ Composite::Attention(options)) if index == 1 => {
            let is_plain = options.soft_cap.is_none() && options.dropout.is_none();
            let by_kernels = is_plain.then(|| attention::total_gradients(options, inputs, y, dy));
            let gradient = |which: usize| match (which, &by_kernels) {
                (0 | 1, Some(gradients)) => Some(gradients[which].clone()),
                (2, _) => None,
                _ => by_definition(op, index, inputs, which, dy, None),
            };
            wanted.filter_map(|which| Some((which, gradient(which)?))).collect()
        }
        Op::Composite(Composite::Attention(options)) => {
            let softmaxes = tuple.output(1);
            let op = Op::Composite(Composite::AttentionGrad(*options));
            let gradients = Node::new(op, &[&[dy, y, &softmaxes], inputs].concat());
            let gradient = |which: usize| match which {
                0..3 => gradients.output(which),
                _ => attention::bias_gradient(options, inputs, dy),
            };
            wanted.map(|which| (which, gradient(which))).collect()
        }
        &Op::Composite(Composite::Recurrent(cell)) if index == 0 => {
            let operands = [inputs[0], inputs[1], y, &tuple.output(1), dy];
            let gradients = Node::new(Op::Composite(Composite::RecurrentGrad(cell)), &operands);
            let [d_gates, d_first] = [0, 1].map(|index| gradients.output(index));
            wanted.rev().map(|which| (which, recurrent(cell, which, y, &d_gates, &d_first))).collect()
        }
        Op::Composite(
            op @ (Composite::AttentionGrad(_) | Composite::Recurrent(_) | Composite::RecurrentGrad(_)),
        ) => wanted
            .filter_map(|which| Some((which, by_definition(op, index, inputs, which, dy, None)?)))
            .collect(),
        other => unreachable!("{} is no tuple", other.name()),
    }
}

/// The gradient of one input of `Composite::Recurrent`, from the results of its backward op.
fn recurrent(cell: Cell, which: usize, states: &Node, d_gates: &Node, d_first: &Node) -> Node {
    let hidden = d_gates.shape()[2] / Cell::KEPT;
    let gates = |first: usize, count: usize| d_gates.narrow(2, first * hidden, count * hidden);
    match (which, cell) {
        (0, _) => {
            let earlier = states.narrow(0, 0, d_gates.shape()[0]).narrow(2, 0, hidden);
            gates(0, cell.gates()).as_rows().t().matmul(&earlier.as_rows())
        }
        (2, Cell::Lstm) => d_gates.clone(),
        (2, Cell::Gru) => Node::concat(&[&gates(0, 2), &gates(3, 1)], 2),
        (3, _) => d_gates.sum_to(&[Cell::KEPT * hidden]),
        _ => d_first.clone(),
    }
}

/// Differentiates the result `index` of the op's definition, for a derivative too rare to need a rule of its own.
fn by_definition(
    op: &Composite,
    index: usize,
    inputs: &[&Node],
    which: usize,
    dy: &Node,
    arg: Option<Arg>,
) -> Option<Node> {
    let variable = [inputs[which].then(Op::Alias)];
    let start = Node::fresh_id();
    let mut inputs = inputs.to_vec();
    inputs[which] = &variable[0];
    pull_back(&composite::define(op, &inputs, arg)[index], dy.clone(), &variable, start).pop()?
}
