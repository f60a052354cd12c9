//! The LSTM and the GRU as nodes, and their definitions, which write every step out.

use smallvec::smallvec;

use super::Node;
use super::composite::Results;
use crate::ir::{Cell, Composite, Op, Unary};

impl Node {
    /// The states of `Composite::Recurrent` on `inputs`.
    #[track_caller]
    pub fn recurrent(cell: Cell, inputs: [&Self; 5]) -> Self {
        // The kernel packs the weights, which a single step does not repay.
        if inputs[1].shape()[0] == 1 || inputs.iter().any(|input| input.len() == 0) {
            return define(cell, inputs).remove(0);
        }
        Self::new(Op::Composite(Composite::Recurrent(cell)), &inputs).output(0)
    }

    fn at_step(&self, step: usize) -> Self {
        self.fixed_narrow(0, step, 1).squeeze(&[0])
    }

    /// The columns of a matrix in `N` equal parts.
    fn columns<const N: usize>(&self) -> [Self; N] {
        let len = self.shape()[1] / N;
        std::array::from_fn(|part| self.fixed_narrow(1, part * len, len))
    }
}

fn side_by_side(parts: &[Node]) -> Node {
    Node::concat(&parts.iter().collect::<Vec<_>>(), 1)
}

fn stacked(steps: &[Node]) -> Node {
    let steps: Vec<Node> = steps.iter().map(|step| step.unsqueeze(0)).collect();
    Node::concat(&steps.iter().collect::<Vec<_>>(), 0)
}

fn sigmoid(x: Node) -> Node {
    // By `tanh`, whose gradient stays finite where `exp` overflows.
    x.mul(0.5).unary(Unary::Tanh).mul(0.5).add(0.5)
}

/// The next state, and the gates.
fn step(cell: Cell, weight: &Node, input: &Node, bias: &Node, state: &Node) -> [Node; 2] {
    match cell {
        Cell::Lstm => {
            let [hidden, memory] = state.columns();
            let [i, f, g, o] = hidden.matmul(&weight.t()).add(input).add(bias).columns();
            let [i, f, g, o] = [sigmoid(i), sigmoid(f), g.unary(Unary::Tanh), sigmoid(o)];
            let memory = f.mul(memory).add(i.mul(&g));
            [side_by_side(&[o.mul(memory.unary(Unary::Tanh)), memory]), side_by_side(&[i, f, g, o])]
        }
        Cell::Gru => {
            let [state_r, state_z, state_n] = state.matmul(&weight.t()).columns();
            let [input_r, input_z, input_n] = input.columns();
            let [bias_r, bias_z, bias_of_state, bias_n] = bias.unsqueeze(0).columns();
            let r = sigmoid(state_r.add(input_r).add(bias_r));
            let z = sigmoid(state_z.add(input_z).add(bias_z));
            let from_state = state_n.add(bias_of_state);
            let n = r.mul(&from_state).add(input_n).add(bias_n).unary(Unary::Tanh);
            [state.sub(&n).mul(&z).add(&n), side_by_side(&[r, z, from_state, n])]
        }
    }
}

pub(super) fn define(cell: Cell, [weight, is_active, inputs, bias, first]: [&Node; 5]) -> Results {
    let mut states = vec![first.clone()];
    let mut gates = Vec::new();
    for at in 0..inputs.shape()[0] {
        let [next, kept] = step(cell, weight, &inputs.at_step(at), bias, &states[at]);
        states.push(next.only_where(&is_active.at_step(at).unsqueeze(1), &states[at]));
        gates.push(kept);
    }
    let no_gates = || Node::constant(0.0, &inputs.resized(2, bias.len()), inputs.dtype());
    smallvec![stacked(&states), if gates.is_empty() { no_gates() } else { stacked(&gates) }]
}

/// The gradients of one step's gates and of the state `before` it, given that of the state `after` it.
fn step_back(
    cell: Cell,
    weight: &Node,
    gates: &Node,
    [before, after]: [&Node; 2],
    d_after: &Node,
) -> [Node; 2] {
    let sigmoid_slope = |y: &Node| y.mul(y.rsub(1.0));
    let tanh_slope = |y: &Node| y.square().rsub(1.0);
    match cell {
        Cell::Lstm => {
            let [i, f, g, o] = gates.columns();
            let [d_hidden, d_memory] = d_after.columns();
            let [[_, old_memory], [_, memory]] = [before, after].map(Node::columns);
            let squashed = memory.unary(Unary::Tanh);
            let d_memory = d_memory.add(d_hidden.mul(&o).mul(tanh_slope(&squashed)));
            let d_gates = side_by_side(&[
                d_memory.mul(&g).mul(sigmoid_slope(&i)),
                d_memory.mul(old_memory).mul(sigmoid_slope(&f)),
                d_memory.mul(i).mul(tanh_slope(&g)),
                d_hidden.mul(squashed).mul(sigmoid_slope(&o)),
            ]);
            let d_before = side_by_side(&[d_gates.matmul(weight), d_memory.mul(f)]);
            [d_gates, d_before]
        }
        Cell::Gru => {
            let [r, z, from_state, n] = gates.columns();
            let d_n = d_after.mul(z.rsub(1.0)).mul(tanh_slope(&n));
            let d_products = side_by_side(&[
                d_n.mul(from_state).mul(sigmoid_slope(&r)),
                d_after.mul(before.sub(n)).mul(sigmoid_slope(&z)),
                d_n.mul(r),
            ]);
            let d_before = d_products.matmul(weight).add(d_after.mul(z));
            [side_by_side(&[d_products, d_n]), d_before]
        }
    }
}

pub(super) fn define_gradients(
    cell: Cell,
    [weight, is_active, states, gates, d_states]: [&Node; 5],
) -> Results {
    let steps = gates.shape()[0];
    let mut d_state = d_states.at_step(steps);
    let mut d_gates = Vec::new();
    for at in (0..steps).rev() {
        let is_active = is_active.at_step(at).unsqueeze(1);
        let around = [&states.at_step(at), &states.at_step(at + 1)];
        let [d_kept, d_before] = step_back(cell, weight, &gates.at_step(at), around, &d_state);
        d_gates.push(d_kept.only_where(&is_active, 0.0));
        d_state = d_before.only_where(&is_active, d_state).add(d_states.at_step(at));
    }
    d_gates.reverse();
    smallvec![stacked(&d_gates), d_state]
}
