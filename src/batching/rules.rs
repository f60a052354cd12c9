//! What each op becomes for a batch. The matches are exhaustive, so a new op does not compile without a rule.

use std::sync::Arc;

use smallvec::smallvec;

use super::{Operand, map, stacked};
use crate::graph::composite::{Results, define};
use crate::graph::{Key, Node, Weights};
use crate::ir::{Binary, Composite, ConvPass, Convolution, Dims, Elementwise, Op, ProductTypes, View};

/// Whether `node` is random by a key that the mapped function has drawn.
pub(super) fn draws_anew(node: &Node, operands: &[Operand]) -> bool {
    match node.op() {
        Op::Map(Elementwise::Binary(Binary::Hash)) => operands.iter().all(|operand| operand.is_fresh),
        Op::Composite(Composite::Attention(options) | Composite::AttentionGrad(options)) => {
            options.dropout.is_some() && operands.last().is_some_and(|key| key.is_fresh)
        }
        _ => false,
    }
}

pub(super) fn of(node: &Node, operands: &[Operand], size: usize) -> Results {
    let shape = stacked(size, node.shape());
    let build = |op: Op, inputs: Vec<Node>| {
        Node::stated(op, &inputs.iter().collect::<Vec<_>>(), &shape, node.dtype(), node.arg())
    };
    let on_all = |op: Op| build(op, for_all(operands, size));
    let aligned = || operands.iter().map(|operand| operand.aligned(node.rank())).collect();
    smallvec![match *node.op() {
        // The positions run on through the batch, as they would without `vmap`.
        Op::Map(_) if draws_anew(node, operands) => {
            let hashed = Key::first_round(&shape, operands[1].example);
            // An example that is large enough goes on to add offsets of its own.
            match Key::period_offsets(node.shape()) {
                Some(own) => hashed.sub(own),
                None => hashed,
            }
        }
        Op::Map(_) | Op::View(View::Expand) => build(node.op().clone(), aligned()),
        Op::Reduce(op, ref axes) => on_all(Op::Reduce(op, shifted(axes))),
        Op::View(ref view) => on_all(Op::View(shifted_view(view))),
        Op::ViewAdjoint(ref view) => on_all(Op::ViewAdjoint(shifted_view(view))),
        Op::Concat { axis } => on_all(Op::Concat { axis: axis + 1 }),
        Op::Gather { axis } => on_all(Op::Gather { axis: axis + 1 }),
        Op::Scatter { axis, reduce } => on_all(Op::Scatter { axis: axis + 1, reduce }),
        Op::Overwrite { axis } => on_all(Op::Overwrite { axis: axis + 1 }),
        Op::CumSum { axis } => on_all(Op::CumSum { axis: axis + 1 }),
        Op::ArgSort { axis, descending } => on_all(Op::ArgSort { axis: axis + 1, descending }),
        Op::AddN | Op::Decode(_) | Op::RequireFinite | Op::Check(_) | Op::Alias | Op::Detach | Op::Fence =>
            on_all(node.op().clone()),
        Op::Matmul(types) => matmul([operands[0], operands[1]], types),
        Op::Recurrence => return folded(node, operands, size, &[0, 1]),
        Op::Numerical(op) if op.is_solve() => Node::solve(op, &Vec::from_iter(&aligned())),
        Op::Numerical(_) => on_all(node.op().clone()),
        Op::Host => each_in_turn(node, operands, size),
        Op::Composite(ref op) => return composite(op, node, operands, size),
        Op::Input(_) | Op::Const(_) | Op::Scalar | Op::Iota =>
            unreachable!("all examples share {}", node.op().name()),
        Op::Recompute | Op::Output(_) | Op::ForLoop(_) =>
            unreachable!("the rewrite handles {}", node.op().name()),
    }]
}

fn for_all(operands: &[Operand], size: usize) -> Vec<Node> {
    operands.iter().map(|operand| operand.for_all(size)).collect()
}

fn shifted(axes: &[usize]) -> Dims {
    axes.iter().map(|axis| axis + 1).collect()
}

fn shifted_view(view: &View) -> View {
    match *view {
        View::Reshape | View::Expand => view.clone(),
        View::Permute(ref order) => {
            View::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect())
        }
        View::Slice { axis, step } => View::Slice { axis: axis + 1, step },
        View::Narrow { axis, start } => View::Narrow { axis: axis + 1, start },
        View::Unfold { axis, step, dilation } => View::Unfold { axis: axis + 1, step, dilation },
    }
}

/// A shared matrix makes one large product of it.
fn matmul([a, b]: [Operand; 2], types: ProductTypes) -> Node {
    let [left, right] = [a, b].map(|operand| operand.batch.unwrap_or(operand.example));
    if left.shape().last() == Some(&1) {
        // An outer product, as of one example's gradient, has no sum. As a map it fuses with what reads it.
        left.cast(types.accumulator).mul(right.cast(types.accumulator)).cast(types.result)
    } else if left.rank() == 2 {
        right.t().matmul_as(&left.t(), types).t()
    } else {
        left.matmul_as(right, types)
    }
}

/// A user's kernel knows only single examples.
fn each_in_turn(node: &Node, operands: &[Operand], size: usize) -> Node {
    let result = |at: usize| {
        let row = |batch: &Node| batch.narrow(0, at, 1).squeeze(&[0]);
        let inputs: Vec<Node> =
            operands.iter().map(|x| x.batch.map_or_else(|| x.example.clone(), row)).collect();
        node.rebuilt_on(&inputs.iter().collect::<Vec<_>>()).unsqueeze(0)
    };
    let results: Vec<Node> = (0..size).map(result).collect();
    Node::concat(&results.iter().collect::<Vec<_>>(), 0)
}

fn composite(op: &Composite, node: &Node, operands: &[Operand], size: usize) -> Results {
    let on_all = |op: Composite| build(Op::Composite(op), node, for_all(operands, size));
    let are_shared = |inputs: &[usize]| inputs.iter().all(|&input| operands[input].batch.is_none());
    match *op {
        Composite::Relu
        | Composite::Sigmoid
        | Composite::Softplus
        | Composite::Expm1
        | Composite::GeluTanh
        | Composite::GeluGate
        | Composite::GeluSlope
        | Composite::CrossEntropy => on_all(op.clone()),
        Composite::Softmax { axis } => on_all(Composite::Softmax { axis: axis + 1 }),
        Composite::LogSoftmax { axis } => on_all(Composite::LogSoftmax { axis: axis + 1 }),
        Composite::InverseStd { ref axes, eps } => on_all(Composite::InverseStd { axes: shifted(axes), eps }),
        Composite::Standardize { ref axes, eps } => {
            on_all(Composite::Standardize { axes: shifted(axes), eps })
        }
        Composite::Attention(options) | Composite::AttentionGrad(options)
            if options.dropout.is_none() || draws_anew(node, operands) =>
        {
            let (tensors, key) =
                operands.split_at(operands.len() - 2 * usize::from(options.dropout.is_some()));
            let key = key.iter().map(|half| half.example.clone());
            build(node.op().clone(), node, for_all(tensors, size).into_iter().chain(key).collect())
        }
        Composite::Linear { .. } if are_shared(&[1]) => {
            build(node.op().clone(), node, vec![operands[0].for_all(size), operands[1].example.clone()])
        }
        Composite::BatchNorm { .. } if are_shared(&[1, 2, 3, 4]) => folded(node, operands, size, &[0]),
        Composite::Convolution(ConvPass::Forward | ConvPass::InputGrad, ..) if are_shared(&[1]) => {
            folded(node, operands, size, &[0])
        }
        Composite::Convolution(pass, ref geometry, _) => smallvec![as_groups(pass, geometry, operands, size)],
        Composite::Pool(..) | Composite::PoolGrad(..) => folded(node, operands, size, &[0, 1]),
        Composite::GatherRows if are_shared(&[0]) => folded(node, operands, size, &[1]),
        Composite::Recurrent(_) if are_shared(&[0, 3]) => recurrent(node, operands, size),
        Composite::RecurrentGrad(_) if are_shared(&[0]) => recurrent(node, operands, size),
        Composite::RoutedLinear { matrices, .. } | Composite::RoutedWeightGrad { matrices } => {
            smallvec![routed(op, matrices, node, operands, size)]
        }
        Composite::Custom => smallvec![custom(node, operands, size)],
        Composite::Attention(_)
        | Composite::AttentionGrad(_)
        | Composite::Linear { .. }
        | Composite::GeluLinear { .. }
        | Composite::GeluLinearGrad { .. }
        | Composite::PagedAttention(_)
        | Composite::WritePages(_)
        | Composite::BatchNorm { .. }
        | Composite::GatherRows
        | Composite::ScatterRows { .. }
        | Composite::Recurrent(_)
        | Composite::RecurrentGrad(_) => by_definition(op, node, operands, size),
    }
}

/// The results of `op`, which has the argument of `node`.
fn build(op: Op, node: &Node, inputs: Vec<Node>) -> Results {
    let inputs: Vec<&Node> = inputs.iter().collect();
    match node.arg() {
        Some(arg) => Node::with_argument(op, &inputs, arg).results(),
        None => Node::new(op, &inputs).results(),
    }
}

/// `[size, .., n, ..]` as `[.., size * n, ..]`, where `n` is an example's `axis`.
fn merged(batch: &Node, axis: usize) -> Node {
    let order: Dims = (1..=axis).chain([0]).chain(axis + 1..batch.rank()).collect();
    batch.permute(&order).regroup(axis..axis + 2, &[batch.shape()[0] * batch.shape()[axis + 1]])
}

/// The reverse.
fn separated(merged: &Node, axis: usize, size: usize) -> Node {
    let order: Dims = [axis].into_iter().chain(0..axis).chain(axis + 1..=merged.rank()).collect();
    merged.regroup(axis..axis + 1, &[size, merged.shape()[axis] / size]).permute(&order)
}

/// For an op whose `rows`, among its inputs, have a first axis along which it works on each element alone.
fn folded(node: &Node, operands: &[Operand], size: usize, rows: &[usize]) -> Results {
    let input = |(at, operand): (usize, &Operand)| {
        if rows.contains(&at) { merged(&operand.for_all(size), 0) } else { operand.example.clone() }
    };
    let results = build(node.op().clone(), node, operands.iter().enumerate().map(input).collect());
    results.iter().map(|result| separated(result, 0, size)).collect()
}

/// The same for the sequences of a recurrent op, which are the second axis where time is the first.
fn recurrent(node: &Node, operands: &[Operand], size: usize) -> Results {
    let input = |(at, operand): (usize, &Operand)| match (at, operand.example.rank()) {
        (0, _) | (_, 1) => operand.example.clone(),
        (1, _) | (_, 3) => merged(&operand.for_all(size), 1),
        _ => merged(&operand.for_all(size), 0),
    };
    let results = build(node.op().clone(), node, operands.iter().enumerate().map(input).collect());
    results.iter().map(|result| separated(result, result.rank() - 2, size)).collect()
}

/// Where each example has weights of its own, or their gradient, it is a group of channels.
fn as_groups(pass: ConvPass, geometry: &Convolution, operands: &[Operand], size: usize) -> Node {
    let [second_axis, result_axis] = if pass == ConvPass::WeightGrad { [1, 0] } else { [0, 1] };
    let geometry = Convolution { groups: geometry.groups * size, ..geometry.clone() };
    let second = merged(&operands[1].for_all(size), second_axis);
    separated(&merged(&operands[0].for_all(size), 1).convolution(&second, pass, &geometry), result_axis, size)
}

/// The rows of all examples make one grouped matmul. Where each has `matrices` of its own, or their gradient, those are stacked.
fn routed(op: &Composite, matrices: usize, node: &Node, operands: &[Operand], size: usize) -> Node {
    if size == 0 {
        return Node::constant(0.0, &stacked(size, node.shape()), node.dtype());
    }
    let all = |at: usize| merged(&operands[at].for_all(size), 0);
    let stacked_index = || {
        let index = operands[2].for_all(size);
        merged(&index.add(index.positions(0).mul(matrices as f64)), 0)
    };
    let result = match *op {
        Composite::RoutedLinear { transposed, encoding, .. } if operands[1].batch.is_none() => {
            let weights = Weights { node: operands[1].example.clone(), encoding };
            weights.unsorted_routed_product(&all(0), &all(2), matrices, transposed)
        }
        Composite::RoutedLinear { transposed, encoding, .. } => Weights { node: all(1), encoding }
            .routed_product(&all(0), &stacked_index(), size * matrices, transposed),
        _ => all(0).routed_weight_gradient(&all(1), &stacked_index(), size * matrices),
    };
    separated(&result, 0, size)
}

/// A user's gradient rule is mapped too, once it is needed.
fn custom(node: &Node, operands: &[Operand], size: usize) -> Node {
    let rule = node.gradient_rule();
    let mapped = move |inputs: &[&Node], y: &Node, dy: &Node| {
        let batches: Vec<Node> = [y, dy].iter().chain(inputs).map(|&batch| batch.clone()).collect();
        map(size, &batches, |examples| {
            rule(&examples[2..].iter().collect::<Vec<_>>(), &examples[0], &examples[1])
        })
    };
    let inputs = for_all(operands, size);
    inputs[0].with_gradient(&inputs[1..], Arc::new(mapped))
}

fn by_definition(op: &Composite, node: &Node, operands: &[Operand], size: usize) -> Results {
    let batches: Vec<Node> = operands.iter().filter_map(|operand| operand.batch.cloned()).collect();
    let definition = |examples: &[Node]| {
        let mut examples = examples.iter();
        let inputs: Vec<&Node> =
            operands.iter().map(|x| x.batch.and_then(|_| examples.next()).unwrap_or(x.example)).collect();
        define(op, &inputs, node.arg()).into_vec()
    };
    map(size, &batches, definition).into()
}
