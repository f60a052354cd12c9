//! RNN, GRU and LSTM. PyTorch's GRU and LSTM run on our kernels, and any other variant has its steps written out.

use super::Outputs;
use super::checked::{all, require, reshape, same_type};
use super::indexing::reversed;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Cell, Composite, DType, Unary};
use crate::onnx::call::{Call, fail};
use crate::onnx::tensors::checked_shape;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Rnn,
    Gru,
    Lstm,
}

impl Kind {
    fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn usual_activations(self) -> &'static [&'static str] {
        match self {
            Self::Rnn => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }
}

/// The weights of one direction, with the gates in ONNX's order.
struct Direction {
    kind: Kind,
    hidden: usize,
    of_input: Node,
    of_state: Node,
    input_bias: Node,
    state_bias: Node,
    peepholes: Option<Node>,
    activations: Vec<String>,
    resets_after_product: bool,
}

impl Direction {
    fn gate(&self, x: &Node, axis: usize, gate: usize) -> Node {
        x.fixed_narrow(axis, gate * self.hidden, self.hidden)
    }

    fn activation(&self, which: usize, x: Node) -> Node {
        match &self.activations[which][..] {
            "Sigmoid" => x.composite(Composite::Sigmoid),
            "Relu" => x.composite(Composite::Relu),
            _ => x.unary(Unary::Tanh),
        }
    }

    /// The states `[steps + 1, batch, parts * hidden]`, from `first` on.
    fn states(&self, x: &Node, is_active: &Node, first: &Node) -> Node {
        let is_usual = self.activations == self.kind.usual_activations()
            && self.peepholes.is_none()
            && x.dtype() == DType::F32;
        let (cell, order): (_, &[usize]) = match self.kind {
            Kind::Lstm if is_usual => (Cell::Lstm, &[0, 2, 3, 1]),
            Kind::Gru if is_usual && self.resets_after_product => (Cell::Gru, &[1, 0, 2]),
            _ => return self.written_out(x, is_active, first),
        };
        let gates = |parts: Vec<Node>| Node::concat(&parts.iter().collect::<Vec<_>>(), 0);
        let in_our_order = |x: &Node| gates(order.iter().map(|&gate| self.gate(x, 0, gate)).collect());
        let summed = in_our_order(&self.input_bias.add(&self.state_bias));
        let bias = match cell {
            Cell::Lstm => summed,
            Cell::Gru => gates(vec![
                summed.narrow(0, 0, 2 * self.hidden),
                self.gate(&self.state_bias, 0, 2),
                self.gate(&self.input_bias, 0, 2),
            ]),
        };
        let inputs = x.matmul(&in_our_order(&self.of_input).t());
        Node::recurrent(cell, [&in_our_order(&self.of_state), is_active, &inputs, &bias, first])
    }

    fn written_out(&self, x: &Node, is_active: &Node, first: &Node) -> Node {
        let inputs = x.matmul(&self.of_input.t()).add(&self.input_bias);
        let mut states = vec![first.clone()];
        for step in 0..x.shape()[0] {
            let next = self.step(&inputs.fixed_narrow(0, step, 1).squeeze(&[0]), &states[step]);
            states.push(next.only_where(&is_active.fixed_narrow(0, step, 1).t(), &states[step]));
        }
        let states: Vec<Node> = states.iter().map(|state| state.unsqueeze(0)).collect();
        Node::concat(&states.iter().collect::<Vec<_>>(), 0)
    }

    fn step(&self, input: &Node, state: &Node) -> Node {
        let hidden = self.gate(state, 1, 0);
        let from = |hidden: &Node| hidden.matmul(&self.of_state.t()).add(&self.state_bias);
        let sums = input.add(from(&hidden));
        let sum = |gate| self.gate(&sums, 1, gate);
        match self.kind {
            Kind::Rnn => self.activation(0, sums.clone()),
            Kind::Gru => {
                let [update, reset] = [0, 1].map(|gate| self.activation(0, sum(gate)));
                let remembered = match self.resets_after_product {
                    true => self.gate(&from(&hidden), 1, 2).mul(reset),
                    false => self.gate(&from(&hidden.mul(reset)), 1, 2),
                };
                let new = self.activation(1, self.gate(input, 1, 2).add(remembered));
                hidden.sub(&new).mul(update).add(new)
            }
            Kind::Lstm => {
                let gate = |gate, memory: &Node| {
                    let glimpse =
                        self.peepholes.iter().map(|peepholes| self.gate(peepholes, 0, gate).mul(memory));
                    self.activation(0, glimpse.fold(sum(gate), |sum, glimpse| sum.add(glimpse)))
                };
                let old = self.gate(state, 1, 1);
                let memory = gate(2, &old).mul(&old).add(gate(0, &old).mul(self.activation(1, sum(3))));
                Node::concat(&[&gate(1, &memory).mul(self.activation(2, memory.clone())), &memory], 1)
            }
        }
    }
}

pub(super) fn recurrent(call: &Call, kind: Kind) -> Result<Outputs> {
    require(!call.flag("input_forget", false)?, "`input_forget` is not implemented")?;
    let is_batch_first = call.flag("layout", false)?;
    let by_step = |x: &Node| if is_batch_first { x.transpose(0, 1) } else { x.clone() };
    let dtype = call.real(0)?.dtype();
    let x = by_step(call.ranked::<3>(0)?.0).widened();
    let &[steps, batch, features] = x.shape() else { unreachable!("it has three axes") };
    let (_, [_, _, hidden]) = call.ranked(2)?;
    let backwards: &[bool] = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let rows = kind.gates() * hidden;
    checked_shape(&[steps, batch, rows])?;
    // The part of an input that is one direction's, and zeros for one that is left out.
    let part = |given: Option<Node>, direction: usize, shape: &[usize]| {
        let Some(given) = given else { return Ok(Node::constant(0.0, shape, x.dtype())) };
        same_type(call.node(0)?, &given)?;
        let needed = [&[backwards.len()], shape].concat();
        require(
            given.shape() == needed,
            format_args!("an input of the shape {:?} must be {needed:?}", given.shape()),
        )?;
        Ok::<_, crate::Error>(given.narrow(0, direction, 1).reshape(shape).widened())
    };
    let usual = kind.usual_activations();
    let activations = call
        .texts("activations")?
        .map_or_else(|| usual.repeat(2), |names| names.iter().map(String::as_str).collect());
    if activations.len() < usual.len() * backwards.len()
        || activations.iter().any(|name| !["Sigmoid", "Tanh", "Relu"].contains(name))
    {
        return fail(format_args!("the activations {activations:?} are not implemented"));
    }
    let lengths = call.optional(4).map(|lengths| reshape(&lengths.cast(DType::I64), &[batch])).transpose()?;
    let is_active = match &lengths {
        Some(lengths) => Node::iota(&[steps, 1], DType::I64).lt(lengths),
        None => Node::constant(1.0, &[steps, batch], DType::Bool),
    };

    let parts = if kind == Kind::Lstm { 2 } else { 1 };
    let mut results = vec![Vec::new(); 1 + parts];
    for (at, &is_backwards) in backwards.iter().enumerate() {
        let input = |position: usize, shape: &[usize]| part(call.optional(position).cloned(), at, shape);
        let biases = input(3, &[2 * rows])?;
        let direction = Direction {
            kind,
            hidden,
            of_input: part(Some(call.node(1)?.clone()), at, &[rows, features])?,
            of_state: input(2, &[rows, hidden])?,
            input_bias: biases.narrow(0, 0, rows),
            state_bias: biases.narrow(0, rows, rows),
            peepholes: call.optional(7).map(|_| input(7, &[3 * hidden])).transpose()?,
            activations: activations[at * usual.len()..][..usual.len()]
                .iter()
                .map(|&name| name.to_owned())
                .collect(),
            resets_after_product: call.flag("linear_before_reset", false)?,
        };
        let first = |position| {
            part(
                call.optional(position)
                    .map(|state| if state.rank() > 1 { by_step(state) } else { state.clone() }),
                at,
                &[batch, hidden],
            )
        };
        let first = (5..5 + parts).map(first).collect::<Result<Vec<_>>>()?;
        let turned = |x: &Node| match (is_backwards, &lengths) {
            (false, _) => Ok(x.clone()),
            (true, None) => Ok(x.flip(0)),
            (true, Some(lengths)) => reversed(x, lengths, 0, 1),
        };
        let states =
            direction.states(&turned(&x)?, &is_active, &Node::concat(&first.iter().collect::<Vec<_>>(), 1));
        let outputs =
            direction.gate(&states.narrow(0, 1, steps), 2, 0).only_where(&is_active.unsqueeze(2), 0.0);
        results[0].push(turned(&outputs)?.unsqueeze(1));
        (0..parts)
            .for_each(|part| results[1 + part].push(direction.gate(&states.narrow(0, steps, 1), 2, part)));
    }
    all(results.iter().map(|directions| {
        let all = Node::concat(&directions.iter().collect::<Vec<_>>(), directions[0].rank() - 3).cast(dtype);
        if all.rank() == 4 && is_batch_first {
            all.permute(&[2, 0, 1, 3])
        } else if all.rank() == 4 {
            all
        } else {
            by_step(&all)
        }
    }))
}
