//! The definitions of the composites in primitives.
//!
//! A definition is what a device without a kernel for the op runs, what the reference device checks such a
//! kernel against, and what gives the op its higher derivatives. They are written out only when a plan is
//! compiled, so a step that is repeated builds one node for each.

use std::f64::consts::FRAC_2_PI;

use super::{Node, Visit, walk};
use crate::ir::{Arg, Attention, Composite, DType, Dims, Op, Program, Reduction, Target};

/// `gelu_tanh(x) = x sigmoid(x (linear + cubic x^2))`, which is the usual form with `tanh` rewritten.
pub(crate) fn gelu_coefficients() -> (f64, f64) {
    let linear = 2.0 * FRAC_2_PI.sqrt();
    (linear, linear * 0.044_715)
}

fn gelu_gate(x: &Node) -> Node {
    let (linear, cubic) = gelu_coefficients();
    x.square().mul(-cubic).sub(linear).mul(x).exp().add(1.0).recip()
}

/// `exp(x - peak)`, its sum and the peak.
fn exponentials(x: &Node, axis: usize) -> [Node; 3] {
    let peak = x.reduce(Reduction::Max, &[axis]);
    let powers = x.sub(&peak).exp();
    [powers.clone(), powers.sum(&[axis]), peak]
}

/// As `exponentials` along the last axis, but a logit of infinity takes all the probability, where that gives NaN.
fn class_exponentials(logits: &Node) -> [Node; 3] {
    let last = logits.rank() - 1;
    let peak = logits.then(Op::Detach).reduce(Reduction::Max, &[last]);
    let powers = logits.sub(&peak).except_where(&logits.eq(f64::INFINITY), 0.0).exp();
    [powers.clone(), powers.sum(&[last]), peak]
}

/// The softmax that cross-entropy's gradient is made of.
pub(crate) fn class_probabilities(logits: &Node) -> Node {
    let [powers, total, _] = class_exponentials(logits);
    powers.mul(total.recip())
}

pub(crate) fn define(op: Composite, inputs: &[&Node]) -> Node {
    let x = inputs[0];
    let last = inputs[0].rank().saturating_sub(1);
    match op {
        Composite::Linear { transposed } => x.times_decoded(inputs[1], transposed),
        Composite::Custom => x.clone(),
        Composite::Relu => x.max(0.0),
        Composite::Sigmoid => x.neg().exp().add(1.0).recip(),
        Composite::Softplus => x.max(0.0).add(x.abs().neg().exp().log1p()),
        Composite::GeluTanh => x.mul(gelu_gate(x)),
        Composite::GeluGate => gelu_gate(x),
        Composite::Softmax { axis } => {
            let [powers, total, _] = exponentials(x, axis);
            powers.mul(total.recip())
        }
        Composite::LogSoftmax { axis } => {
            let [_, total, peak] = exponentials(x, axis);
            x.sub(peak).sub(total.log())
        }
        Composite::InverseStd { eps } => x.variance(&[last], 0).add(f64::from_bits(eps)).sqrt().recip(),
        Composite::Standardize { eps } => {
            x.sub(x.mean(&[last])).mul(define(Composite::InverseStd { eps }, inputs))
        }
        Composite::CrossEntropy => {
            let [_, total, peak] = class_exponentials(x);
            let chosen = x.only_where(&x.positions(last).eq(inputs[1]), 0.0).sum(&[last]);
            peak.sub(&chosen).except_where(&chosen.eq(f64::INFINITY), 0.0).add(total.log())
        }
        Composite::Attention(kind) => attention_weights(kind, inputs).matmul(inputs[2]),
        Composite::AttentionGrad(kind, part) => {
            let d_out = inputs[0];
            let q = inputs[1];
            let k = inputs[2];
            let v = inputs[3];
            let weights = attention_weights(kind, &inputs[1..]);
            if part == 2 {
                return weights.t().matmul(d_out);
            }
            let d_weights = d_out.matmul(&v.t());
            let d_scores =
                d_weights.sub(d_weights.mul(&weights).sum(&[last])).mul(&weights).mul(attention_scale(q));
            if part == 0 { d_scores.matmul(k) } else { d_scores.t().matmul(q) }
        }
    }
}

fn attention_scale(queries: &Node) -> f64 {
    (queries.shape()[queries.rank() - 1].max(1) as f64).sqrt().recip()
}

/// A query that sees no key gets zeros.
fn attention_weights(kind: Attention, inputs: &[&Node]) -> Node {
    let mut scores = inputs[0].matmul(&inputs[1].t()).mul(attention_scale(inputs[0]));
    let last = scores.rank() - 1;
    let [query, key] = [last - 1, last].map(|axis| scores.positions(axis).cast(DType::I64));
    let keys = if kind.limited {
        inputs[3].cast(DType::I64)
    } else {
        Node::constant(scores.shape()[last] as f64, &[], DType::I64)
    };
    if kind.causal {
        let ahead = keys.sub(scores.shape()[last - 1] as f64);
        scores = scores.only_where(&key.le(query.add(ahead)), f64::NEG_INFINITY);
    }
    if kind.limited {
        scores = scores.only_where(&key.lt(keys), f64::NEG_INFINITY);
    } else if let Some(mask) = inputs.get(3) {
        scores = scores.only_where(mask, f64::NEG_INFINITY);
    }
    let peak = scores.then(Op::Detach).reduce(Reduction::Max, &[last]);
    let powers = scores.sub(peak.except_where(&peak.eq(f64::NEG_INFINITY), 0.0)).exp();
    let total = powers.sum(&[last]);
    powers.div(total.except_where(&total.eq(0.0), 1.0))
}

impl Node {
    /// The `InverseStd` of the last axis, which stays with size 1.
    pub fn inverse_std(&self, eps: u64) -> Self {
        Self::new(
            Op::Composite(Composite::InverseStd { eps }),
            &[self],
            &self.resized(self.rank() - 1, 1),
            self.dtype(),
            None,
        )
    }

    /// One loss for each row of logits. `classes` are checked u32 indices.
    #[track_caller]
    pub fn cross_entropy(&self, classes: &Self) -> Self {
        let logits = self.widened();
        let column = classes.unsqueeze(classes.rank());
        Self::new(
            Op::Composite(Composite::CrossEntropy),
            &[&logits, &column],
            column.shape(),
            logits.dtype(),
            None,
        )
        .reshape(classes.shape())
    }

    /// `batch` is what the leading axes of all four broadcast to.
    #[track_caller]
    pub fn attention([q, k, v]: [&Self; 3], mask: Option<&Self>, kind: Attention, batch: &[usize]) -> Self {
        let size = |x: &Self, back: usize| x.shape()[x.rank() - back];
        let shape = |rows: usize, cols: usize| batch.iter().copied().chain([rows, cols]).collect::<Dims>();
        let mut inputs: Vec<Self> =
            [q, k, v].iter().map(|x| x.widened().expand(&shape(size(x, 2), size(x, 1)))).collect();
        let last = if kind.limited { shape(1, 1) } else { shape(size(q, 2), size(k, 2)) };
        inputs.extend(mask.map(|mask| mask.expand(&last)));
        let op = Composite::Attention(kind);
        let inputs = inputs.iter().collect::<Vec<_>>();
        if inputs.iter().any(|input| input.len() == 0) {
            return define(op, &inputs).cast(q.dtype());
        }
        Self::new(Op::Composite(op), &inputs, &shape(size(q, 2), size(v, 1)), inputs[0].dtype(), None)
            .cast(q.dtype())
    }
}

/// The program with each composite that `target` lacks replaced by its definition.
pub(super) fn expand(program: Program, target: Target) -> Program {
    if !program.instrs.iter().any(|instr| target.lacks(instr)) {
        return program;
    }
    let mut nodes: Vec<Node> = Vec::with_capacity(program.instrs.len());
    for instr in &program.instrs {
        let inputs: Vec<&Node> = instr.inputs().map(|input| &nodes[input]).collect();
        nodes.push(match instr.op {
            Op::Composite(op) if target.lacks(instr) => define(op, &inputs),
            _ => Node::new(
                instr.op.clone(),
                &inputs,
                &instr.shape,
                instr.dtype,
                instr.slot.map(|slot| Arg::Slot(slot as usize)),
            ),
        });
    }
    let (visits, outputs) =
        walk(&program.outputs.iter().map(|&output| &nodes[output]).collect::<Vec<_>>(), |_, _| true);
    let instr = |visit: &Visit| {
        visit.to_instr(visit.node.arg().map(|arg| match arg {
            Arg::Slot(slot) => slot as u32,
            other => unreachable!("a definition takes no argument of its own, but has {other:?}"),
        }))
    };
    Program { instrs: visits.iter().map(instr).collect(), outputs, donations: program.donations }
}
