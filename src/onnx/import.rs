//! From a file's messages to a [`Graph`].

use std::collections::{BTreeSet, HashMap, HashSet};

use super::call::fail;
use super::element::ElementType;
use super::graph::{Attribute, Function, Graph, Step};
use super::tensors::Reader;
use super::trainable::Trainable;
use super::weights::{Weight, weight};
use super::{Operators, Port, fold, ops, proto};
use crate::error::{Error, Result, short_name};
use crate::ir::DType;

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// As [`Operators::with`] takes it.
pub(super) fn full_name(domain: &str, operator: &str) -> String {
    if is_standard(domain) { operator.to_owned() } else { format!("{domain}.{operator}") }
}

/// The version of ONNX's own operators. Where the model and its functions name one, those must mean the same.
pub(super) fn opset(model: &proto::Model) -> Result<i64> {
    let mut opsets = model.opsets.iter().chain(model.functions.iter().flat_map(|function| &function.opsets));
    match opsets.find(|opset| is_standard(&opset.domain)).map_or(ops::NEWEST_OPSET, |opset| opset.version) {
        version @ 1..=ops::NEWEST_OPSET => Ok(version),
        version => fail(format_args!(
            "it has opset {version}, and the newest that is implemented is {}",
            ops::NEWEST_OPSET
        )),
    }
}

/// `nodes` in order, each followed by those of its graphs.
pub(super) fn list_nodes(nodes: &[proto::Node]) -> Vec<&proto::Node> {
    let mut all = Vec::new();
    for node in nodes {
        all.push(node);
        for graph in node.attributes.iter().flat_map(|attribute| &attribute.graph) {
            all_nodes(graph, &mut all);
        }
    }
    all
}

pub(super) fn all_nodes<'a>(graph: &'a proto::Graph, nodes: &mut Vec<&'a proto::Node>) {
    nodes.extend(list_nodes(&graph.nodes));
}

/// Those that a caller gives. Older files also list their weights among the inputs.
pub(super) fn given_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let stored: HashSet<&str> = graph.initializers.iter().map(|tensor| &tensor.name[..]).collect();
    graph.inputs.iter().filter(move |input| !stored.contains(&input.name[..]))
}

/// Names all the operators and attributes that are not implemented.
pub(super) fn refuse_unknown(graph: &proto::Graph, operators: &Operators, opset: i64) -> Result<()> {
    let mut unknown = BTreeSet::new();
    for node in list_nodes(&graph.nodes) {
        let name = full_name(&node.domain, &node.operator);
        match ops::find(&name) {
            _ if operators.0.contains_key(&name) => {}
            None => _ = unknown.insert(name),
            Some(known) if opset < known.since => _ = unknown.insert(format!("{name} of opset {opset}")),
            Some(known) => {
                let others = node
                    .attributes
                    .iter()
                    .filter(|it| !known.attributes.split(' ').any(|known| known == it.name));
                unknown.extend(others.map(|attribute| format!("{name} with {}", attribute.name)));
            }
        }
    }
    if unknown.is_empty() {
        return Ok(());
    }
    let names: Vec<String> = unknown.iter().map(|name| format!("`{}`", short_name(name))).collect();
    fail(format_args!("it has operators that are not implemented: {}", names.join(", ")))
}

pub(super) struct Importer<'a> {
    pub reader: Reader<'a>,
    pub operators: &'a Operators,
    /// For the graph that is being read and those around it: the edge of each name.
    pub scopes: Vec<HashMap<&'a str, usize>>,
    pub edges: usize,
    pub weights: Vec<Weight>,
}

impl<'a> Importer<'a> {
    fn define(&mut self, name: &'a str) -> Result<usize> {
        if self.scopes.last_mut().expect("a graph is open").insert(name, self.edges).is_some() {
            return fail(format_args!("it defines `{}` twice", short_name(name)));
        }
        self.edges += 1;
        Ok(self.edges - 1)
    }

    fn edge(&self, name: &str) -> Result<usize> {
        let edge = self.scopes.iter().rev().find_map(|scope| scope.get(name).copied());
        edge.ok_or_else(|| {
            Error::custom(format_args!("it uses `{}` before anything defines it", short_name(name)))
        })
    }

    pub fn graph(&mut self, source: &'a proto::Graph) -> Result<Graph> {
        if !source.sparse_initializers.is_empty() {
            return fail("sparse tensors are not implemented");
        }
        let mut graph = Graph { first_edge: self.edges, ..Graph::default() };
        self.scopes.push(HashMap::new());
        graph.inputs = given_inputs(source).map(|input| self.define(&input.name)).collect::<Result<_>>()?;
        let [settings, statistics] =
            [ops::is_setting, ops::is_statistic].map(|test| inputs_where(source, test));
        let trainable = Trainable::of(source);
        for tensor in &source.initializers {
            let stored = self.reader.read(tensor)?;
            let edge = self.define(&tensor.name)?;
            let is_learnt =
                matches!(stored.element_type, ElementType::Native(DType::F32 | DType::F16 | DType::BF16))
                    && !tensor.sizes.is_empty();
            if is_learnt && self.scopes.len() == 1 && !settings.contains(&tensor.name[..]) {
                let is_statistic = statistics.contains(&tensor.name[..]);
                self.weights.push(weight(&tensor.name, edge, stored.array, is_statistic, &trainable)?);
            } else {
                graph.constants.push((edge, stored.into()));
            }
        }
        for node in &source.nodes {
            graph.steps.push(self.step(node)?);
        }
        graph.outputs = source.outputs.iter().map(|output| self.edge(&output.name)).collect::<Result<_>>()?;
        graph.output_ports = source.outputs.iter().map(|output| Port::new(output).ok()).collect();
        self.scopes.pop();
        Ok(graph)
    }

    fn step(&mut self, node: &'a proto::Node) -> Result<Step> {
        let operator = full_name(&node.domain, &node.operator);
        let own = self.operators.0.get(&operator);
        let given = |name: &'a String| Some(&name[..]).filter(|name| !name.is_empty());
        let inputs = node.inputs.iter().map(|name| given(name).map(|name| self.edge(name)).transpose());
        Ok(Step {
            name: if node.name.is_empty() { node.outputs.first() } else { Some(&node.name) }
                .cloned()
                .unwrap_or_default(),
            function: match own {
                Some(own) => Function::Own(own.clone()),
                None => ops::find(&operator).expect("unknown ones have been refused").function.clone(),
            },
            folder: fold::folder(&operator).filter(|_| own.is_none()),
            inputs: inputs.collect::<Result<_>>()?,
            attributes: node
                .attributes
                .iter()
                .map(|it| Ok((it.name.clone(), self.attribute(it)?)))
                .collect::<Result<_>>()?,
            outputs: node
                .outputs
                .iter()
                .map(|name| given(name).map(|name| self.define(name)).transpose())
                .collect::<Result<_>>()?,
            operator,
            released: Vec::new(),
        })
    }

    fn attribute(&mut self, attribute: &'a proto::Attribute) -> Result<Attribute> {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        Ok(match (attribute.kind, &attribute.tensor, &attribute.graph) {
            (1, ..) => Attribute::Float(attribute.float),
            (2, ..) => Attribute::Int(attribute.int),
            (3, ..) => Attribute::Text(text(&attribute.text)),
            (4, Some(tensor), _) => Attribute::Tensor(self.reader.read(tensor)?.into()),
            (5, _, Some(graph)) => Attribute::Graph(self.graph(graph)?),
            (6, ..) => Attribute::Floats(attribute.floats.clone()),
            (7, ..) => Attribute::Ints(attribute.ints.clone()),
            (8, ..) => Attribute::Texts(attribute.texts.iter().map(text).collect()),
            (13, ..) => Attribute::Type,
            _ => {
                return fail(format_args!(
                    "the kind of the attribute `{}` is not implemented",
                    short_name(&attribute.name)
                ));
            }
        })
    }
}

/// The names that are some operator's input at a position for which `test` holds, also by way of an `Identity`, with
/// which exporters share equal tensors.
fn inputs_where(graph: &proto::Graph, test: fn(&str, usize) -> bool) -> HashSet<&str> {
    let mut names = HashSet::new();
    for node in list_nodes(&graph.nodes).into_iter().rev() {
        let passes_on =
            node.operator == "Identity" && node.outputs.iter().any(|name| names.contains(&name[..]));
        let chosen = node.inputs.iter().enumerate().filter(|(at, _)| passes_on || test(&node.operator, *at));
        names.extend(chosen.map(|(_, name)| &name[..]));
    }
    names
}
