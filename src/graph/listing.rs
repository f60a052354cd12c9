//! A graph as text and as Graphviz DOT.

use super::node::Value;
use super::{Node, Visit, walk};
use crate::ir::{Op, Scalar};

/// The pending nodes under `root`, down to those with values, each with its op and its type.
fn described(root: &Node) -> Vec<(Visit, String, String)> {
    let (visits, _) = walk(&[root], |_, state| !matches!(state.value, Value::Ready(_)));
    let describe = |visit: Visit| {
        let node = &visit.node;
        let number = |bits| match Scalar::decode(bits, node.dtype()) {
            Scalar::Float(x) if node.dtype().size() < size_of::<f64>() => format!("{:?}", x as f32),
            Scalar::Float(x) => format!("{x:?}"),
            Scalar::Int(n) => n.to_string(),
        };
        let op = match (node.op(), node.arg()) {
            _ if node.is_evaluated() => "data".to_owned(),
            (&Op::Const(bits), _) => number(bits),
            (Op::Scalar, Some(arg)) => number(arg.bits()),
            (op, _) => op.name(),
        };
        let kind = format!("{} {:?}", node.dtype(), node.shape());
        (visit, op, kind)
    };
    visits.into_iter().map(describe).collect()
}

pub(crate) fn as_text(root: &Node) -> String {
    let line = |(at, (visit, op, kind)): (usize, (Visit, String, String))| {
        let inputs: Vec<String> = visit.inputs().map(|input| format!("%{input}")).collect();
        let inputs = if inputs.is_empty() { String::new() } else { format!("({})", inputs.join(", ")) };
        format!("%{at}: {kind} = {op}{inputs}\n")
    };
    described(root).into_iter().enumerate().map(line).collect()
}

pub(crate) fn as_dot(root: &Node) -> String {
    let mut dot = String::from("digraph {\n  node [shape=box];\n");
    for (at, (visit, op, kind)) in described(root).into_iter().enumerate() {
        dot += &format!("  n{at} [label=\"{op}\\n{kind}\"];\n");
        dot.extend(visit.inputs().map(|input| format!("  n{input} -> n{at};\n")));
    }
    dot + "}\n"
}
