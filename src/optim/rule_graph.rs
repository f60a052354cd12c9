//! The graph that one call of a rule builds, in a form in which it can be compared with others and rewritten.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHasher;
use smallvec::SmallVec;

use super::formula::{Numbers, Terms};
use super::{Step, UpdateRule};
use crate::graph::{Node, walk};
use crate::ir::{Arg, DType, Elementwise, Op};
use crate::tensor::DynTensor;

/// Data that a rule makes on the host is compared by its values up to this size, and beyond it never counts as the same.
const MAX_COMPARED_ELEMENTS: usize = 1024;

pub(super) struct RuleGraph {
    /// Below the id of every node that the rule has built.
    start: u64,
    /// The weights, the gradient and the state.
    inputs: Vec<Node>,
    /// The new weights and state.
    pub outputs: Vec<Node>,
    /// Those of a built-in rule.
    pub formula_numbers: Numbers<Node>,
    /// False if it surely has no matmul, which saves looking for one.
    pub may_multiply: bool,
}

/// The nodes of a [`RuleGraph`]: its inputs, and then the others in the order in which they were built.
pub(super) struct Listing {
    start: u64,
    pub inputs: usize,
    pub nodes: Vec<Node>,
    /// Positions in `nodes`.
    pub operands: Vec<SmallVec<[usize; 4]>>,
    pub outputs: Vec<usize>,
}

impl RuleGraph {
    /// Calls `rule` on the weights, the gradient and the state in `inputs`.
    pub fn build(rule: &dyn UpdateRule, step: &Step, inputs: Vec<Node>) -> Self {
        if inputs[0].dtype() == DType::F64 && rule.formula().is_none() {
            return Self::build_in_f64(rule, step, inputs);
        }
        let start = Node::fresh_id();
        let Some(formula) = rule.formula() else {
            let [weights, gradient] = [0, 1].map(|at| DynTensor::wrap(inputs[at].clone()));
            let mut state: Vec<DynTensor> = inputs[2..].iter().cloned().map(DynTensor::wrap).collect();
            let new = rule.update(step, &weights, &gradient, &mut state);
            let outputs = [new].into_iter().chain(state).map(|tensor| tensor.raw.node).collect();
            return Self { start, inputs, outputs, formula_numbers: Numbers::new(), may_multiply: true };
        };
        let terms = Terms::new(formula, step, &inputs[0], &inputs[1]);
        let formula_numbers = terms.numbers.clone();
        let mut state = inputs[2..].to_vec();
        let new = formula.apply(terms, &mut state);
        let outputs = [new].into_iter().chain(state).collect();
        Self { start, inputs, outputs, formula_numbers, may_multiply: formula.has_matmuls() }
    }

    /// A user's rule is written on tensors of f32, so its graph is built on those, and then again in f64.
    fn build_in_f64(rule: &dyn UpdateRule, step: &Step, inputs: Vec<Node>) -> Self {
        let narrow = Self::build(rule, step, inputs.iter().map(|input| input.cast(DType::F32)).collect());
        let listing = narrow.listing();
        let mut wide = inputs.clone();
        for (node, operands) in listing.nodes.iter().zip(&listing.operands).skip(listing.inputs) {
            let types: Vec<DType> = operands.iter().map(|&at| listing.nodes[at].dtype()).collect();
            let operands: Vec<&Node> = operands.iter().map(|&at| &wide[at]).collect();
            wide.push(in_f64(node, &operands, &types));
        }
        Self { inputs, outputs: listing.outputs.iter().map(|&at| wide[at].clone()).collect(), ..narrow }
    }

    pub fn into_outputs(self) -> Vec<Node> {
        self.outputs
    }

    pub fn listing(&self) -> Listing {
        let input_position = |node: &Node| self.inputs.iter().position(|input| input.id() == node.id());
        let (visits, roots) =
            walk(&self.outputs.iter().collect::<Vec<_>>(), |node, _| node.id() > self.start);
        let mut nodes = self.inputs.clone();
        let mut operands = vec![SmallVec::new(); nodes.len()];
        let mut positions = Vec::with_capacity(visits.len());
        for visit in &visits {
            if let Some(at) = input_position(&visit.node) {
                positions.push(at);
            } else {
                operands.push(visit.inputs().map(|input| positions[input]).collect());
                positions.push(nodes.len());
                nodes.push(visit.node.clone());
            }
        }
        let outputs = roots.into_iter().map(|root| positions[root]).collect();
        Listing { start: self.start, inputs: self.inputs.len(), nodes, operands, outputs }
    }
}

impl Listing {
    /// The run-time numbers that the rule has made, such as its rate.
    pub fn numbers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.id() > self.start && *node.op() == Op::Scalar)
    }

    /// Their values.
    pub fn bits(&self) -> impl Iterator<Item = u64> {
        self.numbers().filter_map(Node::arg).map(|arg| arg.bits())
    }

    /// A hash that is equal for graphs which differ only in the values of their inputs and numbers.
    pub fn structure(&self) -> u64 {
        let mut hasher = FxHasher::default();
        for (at, node) in self.nodes.iter().enumerate() {
            (node.shape(), node.dtype(), &self.operands[at]).hash(&mut hasher);
            if at >= self.inputs {
                self.hash_op(node, &mut hasher);
            }
        }
        self.outputs.hash(&mut hasher);
        hasher.finish()
    }

    fn hash_op(&self, node: &Node, hasher: &mut FxHasher) {
        let is_data = matches!(node.op(), Op::Input(_));
        if node.id() < self.start || node.has_host_kernel() || is_data && node.len() > MAX_COMPARED_ELEMENTS {
            node.id().hash(hasher);
        } else if is_data {
            let mut bytes = Vec::new();
            match node.array().map(|array| array.write_to(&mut bytes)) {
                Ok(Ok(())) => bytes.hash(hasher),
                _ => node.id().hash(hasher),
            }
        } else {
            node.op().hash(hasher);
            node.numbers_in_body().for_each(|bits| bits.hash(hasher));
            if let Some(Arg::Bits(bits)) = node.arg().filter(|_| *node.op() != Op::Scalar) {
                bits.hash(hasher);
            }
        }
    }
}

/// What `node` computes, from operands in which f64 has taken the place of f32. Its own have the `types`.
fn in_f64(node: &Node, operands: &[&Node], types: &[DType]) -> Node {
    let wide = if node.dtype() == DType::F32 { DType::F64 } else { node.dtype() };
    match node.op() {
        _ if operands.is_empty() => node.cast(wide),
        Op::Map(Elementwise::Cast) => operands[0].cast(wide),
        Op::Matmul(_) if wide == DType::F64 => operands[0].matmul(operands[1]),
        // Its operand is a tuple, which has stayed in f32.
        Op::Output(_) => node.rebuilt_on(operands).cast(wide),
        op if op.is_tuple() || *op == Op::Host => {
            let narrow: Vec<Node> =
                operands.iter().zip(types).map(|(operand, &dtype)| operand.cast(dtype)).collect();
            let rebuilt = node.rebuilt_on(&narrow.iter().collect::<Vec<_>>());
            if op.is_tuple() { rebuilt } else { rebuilt.cast(wide) }
        }
        op => Node::stated(op.clone(), operands, node.shape(), wide, node.arg()),
    }
}
