//! A model's own functions. Each call is replaced by the function's nodes, so nothing later knows of them.

use std::collections::HashMap;

use prost::Message;

use super::call::fail;
use super::import::{full_name, list_nodes};
use super::{Operators, proto};
use crate::error::{Result, short_name};

/// What all calls together may expand to.
const MAX_NODES: usize = 1_000_000;
const MAX_BYTES: usize = 1 << 28;
/// Of calls, branches and loops within each other.
const MAX_DEPTH: usize = 64;

/// A name with its domain, and which of the overloads of that name it is.
type Key = (String, String);

struct Inliner<'a> {
    functions: HashMap<Key, &'a proto::Function>,
    /// The nodes that a call expands to. `None` while they are being counted.
    sizes: HashMap<Key, Option<usize>>,
    calls: usize,
    bytes: usize,
}

/// A user's operator comes before a function of its name.
pub(super) fn inline(
    graph: &mut proto::Graph,
    functions: &[proto::Function],
    operators: &Operators,
) -> Result<()> {
    let keyed = functions.iter().map(|it| ((full_name(&it.domain, &it.name), it.overload.clone()), it));
    let functions: HashMap<_, _> = keyed.filter(|((name, _), _)| !operators.0.contains_key(name)).collect();
    if functions.is_empty() {
        return Ok(());
    }
    let mut inliner = Inliner { functions, sizes: HashMap::new(), calls: 0, bytes: 0 };
    // Counting first refuses a model that would explode before any of it is written out.
    if inliner.added_by(&graph.nodes, 0)? > MAX_NODES {
        return fail(format_args!("its functions expand to more than {MAX_NODES} nodes, which is the limit"));
    }
    graph.nodes = inliner.expanded(std::mem::take(&mut graph.nodes), 0)?;
    Ok(())
}

fn key_of(node: &proto::Node) -> Key {
    (full_name(&node.domain, &node.operator), node.overload.clone())
}

fn require_shallow(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return fail(format_args!("its functions nest more than {MAX_DEPTH} deep, which is the limit"));
    }
    Ok(())
}

impl Inliner<'_> {
    /// How many nodes the calls among `nodes`, and in their graphs, expand to.
    fn added_by(&mut self, nodes: &[proto::Node], depth: usize) -> Result<usize> {
        require_shallow(depth)?;
        let mut total = 0usize;
        for key in list_nodes(nodes).into_iter().map(key_of) {
            let Some(&function) = self.functions.get(&key) else { continue };
            let size = match self.sizes.get(&key) {
                Some(Some(size)) => *size,
                Some(None) => {
                    return fail(format_args!("its function `{}` calls itself", short_name(&key.0)));
                }
                None => {
                    self.sizes.insert(key.clone(), None);
                    let own = list_nodes(&function.nodes).len() + function.outputs.len();
                    let size = self.added_by(&function.nodes, depth + 1)?.saturating_add(own);
                    self.sizes.insert(key, Some(size));
                    size
                }
            };
            total = total.saturating_add(size);
        }
        Ok(total)
    }

    fn expanded(&mut self, nodes: Vec<proto::Node>, depth: usize) -> Result<Vec<proto::Node>> {
        require_shallow(depth)?;
        let mut expanded = Vec::new();
        for mut node in nodes {
            if let Some(&function) = self.functions.get(&key_of(&node)) {
                let body = self.body(function, &node)?;
                expanded.extend(self.expanded(body, depth + 1)?);
                continue;
            }
            for graph in node.attributes.iter_mut().flat_map(|attribute| &mut attribute.graph) {
                graph.nodes = self.expanded(std::mem::take(&mut graph.nodes), depth + 1)?;
            }
            expanded.push(node);
        }
        Ok(expanded)
    }

    /// The nodes of `function` for one call, under names that no other call has.
    fn body(&mut self, function: &proto::Function, call: &proto::Node) -> Result<Vec<proto::Node>> {
        if call.inputs.len() > function.inputs.len() || call.outputs.len() > function.outputs.len() {
            let name = short_name(&function.name);
            return fail(format_args!("a call of its function `{name}` has too many inputs or outputs"));
        }
        self.calls += 1;
        self.charge(function.encoded_len())?;
        self.charge_for_nodes(&function.nodes, 0)?;
        let given = call.inputs.iter().map(String::as_str).chain(std::iter::repeat(""));
        let arguments = Arguments {
            prefix: format!("{}#{}/", short_name(&function.name), self.calls),
            inputs: function.inputs.iter().map(String::as_str).zip(given).collect(),
            attributes: function
                .defaults
                .iter()
                .chain(&call.attributes)
                .map(|it| (&it.name[..], it))
                .collect(),
        };
        let mut nodes = function.nodes.clone();
        self.bind(&mut nodes, &arguments)?;
        for (own, wanted) in
            function.outputs.iter().zip(&call.outputs).filter(|(_, wanted)| !wanted.is_empty())
        {
            let mut source = own.clone();
            self.rename(&mut source, &arguments)?;
            let (inputs, outputs) = (vec![source], vec![wanted.clone()]);
            nodes.push(proto::Node {
                operator: "Identity".to_owned(),
                inputs,
                outputs,
                ..Default::default()
            });
        }
        Ok(nodes)
    }

    fn bind(&mut self, nodes: &mut [proto::Node], arguments: &Arguments) -> Result<()> {
        for node in nodes {
            node.inputs
                .iter_mut()
                .chain(&mut node.outputs)
                .try_for_each(|name| self.rename(name, arguments))?;
            for mut attribute in std::mem::take(&mut node.attributes) {
                if attribute.reference.is_empty() {
                    attribute.graph.iter_mut().try_for_each(|graph| self.bind_graph(graph, arguments))?;
                    node.attributes.push(attribute);
                } else if let Some(&given) = arguments.attributes.get(&attribute.reference[..]) {
                    self.charge(given.encoded_len())?;
                    given.graph.iter().try_for_each(|graph| self.charge_for_graph(graph, 0))?;
                    node.attributes.push(proto::Attribute { name: attribute.name, ..given.clone() });
                }
            }
        }
        Ok(())
    }

    fn bind_graph(&mut self, graph: &mut proto::Graph, arguments: &Arguments) -> Result<()> {
        let ports = graph.inputs.iter_mut().chain(&mut graph.outputs).map(|port| &mut port.name);
        let stored = graph.initializers.iter_mut().map(|tensor| &mut tensor.name);
        ports.chain(stored).try_for_each(|name| self.rename(name, arguments))?;
        self.bind(&mut graph.nodes, arguments)
    }

    fn rename(&mut self, name: &mut String, arguments: &Arguments) -> Result<()> {
        match arguments.inputs.get(&name[..]) {
            _ if name.is_empty() => {}
            Some(&given) => given.clone_into(name),
            None => name.insert_str(0, &arguments.prefix),
        }
        self.charge(size_of::<String>() + name.len())
    }

    /// Graphs and tensors that are passed as attributes can multiply too, which counting the calls does not show.
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            return fail(format_args!(
                "its functions expand to more than {} MiB, which is the limit",
                MAX_BYTES >> 20
            ));
        }
        Ok(())
    }

    /// For a copy of these messages, which take far more memory than bytes of the file.
    fn charge_for_nodes(&mut self, nodes: &[proto::Node], depth: usize) -> Result<()> {
        require_shallow(depth)?;
        for node in nodes {
            self.charge(size_of_val(node) + size_of_val(&node.attributes[..]))?;
            let mut graphs = node.attributes.iter().flat_map(|attribute| &attribute.graph);
            graphs.try_for_each(|graph| self.charge_for_graph(graph, depth + 1))?;
        }
        Ok(())
    }

    fn charge_for_graph(&mut self, graph: &proto::Graph, depth: usize) -> Result<()> {
        let ports = size_of_val(&graph.inputs[..]) + size_of_val(&graph.outputs[..]);
        self.charge(size_of_val(graph) + ports + size_of_val(&graph.initializers[..]))?;
        self.charge_for_nodes(&graph.nodes, depth)
    }
}

/// What the names within a function stand for in one call.
struct Arguments<'a> {
    prefix: String,
    /// An empty name for one that is left out.
    inputs: HashMap<&'a str, &'a str>,
    attributes: HashMap<&'a str, &'a proto::Attribute>,
}
