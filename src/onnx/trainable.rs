//! Which initializers train by default: the weights and biases of products, convolutions, norms and lookups.
//!
//! A file does not say which of its tensors were parameters, and which were masks or tables. So this goes by what the graph
//! does with them. Exporters write a layer as several operators, such as `MatMul` and `Add`, and those count as one.

use std::collections::{HashMap, HashSet};

use super::import::{all_nodes, full_name};
use super::{ops, proto};

/// What a value that depends on the model's inputs is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Activation {
    /// A mean or a norm of one, by which a written-out norm may divide.
    Statistic,
    /// The result of that division, which the norm's weight multiplies.
    Normalized,
    /// A product with weights, or a norm's with its weight, to which a bias may be added.
    Weighted,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// What positions are multiplied by for a sine: a weight, unless it is just a row of frequencies.
    Frequencies,
    /// A bias or a norm's weight, if it has only one long axis.
    Vector,
    Weight,
}

pub(super) struct Trainable<'a>(HashMap<&'a str, Role>);

impl<'a> Trainable<'a> {
    pub fn of(graph: &'a proto::Graph) -> Self {
        let mut nodes = Vec::new();
        all_nodes(graph, &mut nodes);
        let stored: HashSet<&str> = graph.initializers.iter().map(|tensor| &tensor.name[..]).collect();
        let inputs = graph.inputs.iter().map(|input| &input.name[..]).filter(|name| !stored.contains(name));
        let mut activations: HashMap<&str, Activation> =
            inputs.map(|name| (name, Activation::Other)).collect();
        let mut trainable = Self(HashMap::new());
        let angles = angles(&nodes);
        for node in &nodes {
            let gives_angles = node.outputs.iter().any(|name| angles.contains(&name[..]));
            let inputs: Vec<_> = node.inputs.iter().map(|name| activations.get(&name[..]).copied()).collect();
            for (at, name) in node.inputs.iter().enumerate().filter(|(at, _)| inputs[*at].is_none()) {
                if let Some(role) = role(&full_name(&node.domain, &node.operator), at, &inputs) {
                    let is_product = matches!(&node.operator[..], "MatMul" | "Einsum");
                    trainable.add(name, if is_product && gives_angles { Role::Frequencies } else { role });
                }
            }
            if let Some(activation) = result(node, &inputs) {
                let outputs = node.outputs.iter().filter(|name| !name.is_empty());
                activations.extend(outputs.map(|name| (&name[..], activation)));
            }
        }
        // A weight may be computed from initializers, by a transposition, a cast or weight normalization.
        for node in nodes.iter().rev().filter(|node| !matches!(&node.operator[..], "Shape" | "Size")) {
            let outputs = node.outputs.iter().filter_map(|name| trainable.0.get(&name[..]).copied());
            if let Some(role) = outputs.max() {
                let sources =
                    node.inputs.iter().enumerate().filter(|(at, _)| !ops::is_setting(&node.operator, *at));
                for (_, name) in sources.filter(|(_, name)| !activations.contains_key(&name[..])) {
                    trainable.add(name, role);
                }
            }
        }
        trainable
    }

    fn add(&mut self, name: &'a str, role: Role) {
        if !name.is_empty() {
            let known = self.0.entry(name).or_insert(role);
            *known = role.max(*known);
        }
    }

    pub fn contains(&self, name: &str, shape: &[usize], values: &[f32]) -> bool {
        let long_axes = shape.iter().filter(|&&size| size > 1).count();
        let has_the_role = match self.0.get(name) {
            Some(Role::Frequencies) => long_axes > 1,
            Some(Role::Weight) => true,
            Some(Role::Vector) => long_axes <= 1,
            None => false,
        };
        // These are looked up and multiplied just as weights are, so only their values give them away.
        has_the_role && !is_mask(values) && !is_table_of_sines(shape, values)
    }
}

/// The values that are only rearranged on their way to a sine or a cosine.
fn angles<'a>(nodes: &[&'a proto::Node]) -> HashSet<&'a str> {
    let mut angles = HashSet::new();
    for node in nodes.iter().rev() {
        let takes_angles = match &node.operator[..] {
            "Sin" | "Cos" => true,
            "Identity" | "Cast" | "Transpose" | "Reshape" | "Squeeze" | "Unsqueeze" | "Concat" => {
                node.outputs.iter().any(|name| angles.contains(&name[..]))
            }
            _ => false,
        };
        if takes_angles {
            angles.extend(node.inputs.iter().map(String::as_str));
        }
    }
    angles
}

/// That of the input `at`, which does not depend on the model's inputs. Neither do those for which `inputs` has `None`.
fn role(operator: &str, at: usize, inputs: &[Option<Activation>]) -> Option<Role> {
    let has = |wanted| inputs.contains(&Some(wanted));
    let is_weight = match operator {
        "Add" => return has(Activation::Weighted).then_some(Role::Vector),
        "Mul" => return has(Activation::Normalized).then_some(Role::Vector),
        "Gemm" if at == 2 => return inputs[..2].contains(&None).then_some(Role::Vector),
        // Of two that are both constant, such as a table of positions and its projection, the second is the weight.
        "MatMul" | "Gemm" | "Einsum" => at > 0 || inputs.iter().any(Option::is_some),
        "Gather" | "GatherElements" | "GatherND" => at == 0,
        "Conv" | "ConvTranspose" | "CausalConvWithState" => matches!(at, 1 | 2),
        "LayerNormalization" | "RMSNormalization" | "BatchNormalization" => matches!(at, 1 | 2),
        "InstanceNormalization" | "GroupNormalization" => matches!(at, 1 | 2),
        "RNN" | "GRU" | "LSTM" => matches!(at, 1..=3 | 7),
        "GroupedMatMul" => matches!(at, 1 | 3),
        "SimplifiedLayerNormalization" | "com.microsoft.BiasGelu" | "com.microsoft.FastGelu" => at == 1,
        "com.microsoft.FusedMatMul" => at == 1,
        "com.microsoft.Attention" => matches!(at, 1 | 2),
        "com.microsoft.MultiHeadAttention" => at == 3,
        "com.microsoft.SkipLayerNormalization" | "com.microsoft.SkipSimplifiedLayerNormalization" => at > 1,
        "com.microsoft.EmbedLayerNormalization" => matches!(at, 2..=6),
        _ => false,
    };
    is_weight.then_some(Role::Weight)
}

/// What a node's outputs are. `None` if they do not depend on the values of the model's inputs.
fn result(node: &proto::Node, inputs: &[Option<Activation>]) -> Option<Activation> {
    use Activation::{Normalized, Other, Statistic, Weighted};
    let has_constant = inputs.iter().take(2).any(Option::is_none);
    let has_bias = node.inputs.get(2).is_some_and(|name| !name.is_empty());
    Some(match (&node.operator[..], inputs) {
        ("If", _) => Other,
        ("Shape" | "Size", _) => return None,
        ("Identity" | "Cast" | "CastLike" | "Transpose" | "Expand", [first, ..]) => return *first,
        ("Reshape" | "Flatten" | "Squeeze" | "Unsqueeze", [first, ..]) => return *first,
        _ if inputs.iter().all(Option::is_none) => return None,
        ("MatMul" | "Gemm" | "Einsum" | "Conv" | "ConvTranspose", _) if has_constant && !has_bias => Weighted,
        ("ReduceMean" | "ReduceL2" | "ReduceSumSquare", _) => Statistic,
        ("InstanceNormalization" | "LpNormalization" | "MeanVarianceNormalization", _) => Normalized,
        ("Add" | "Mul" | "Div" | "Max" | "Clip" | "Sqrt" | "Pow" | "Reciprocal", _)
            if inputs.iter().flatten().all(|input| *input == Statistic) =>
        {
            Statistic
        }
        ("Div", [Some(_), Some(Statistic)]) => Normalized,
        ("Mul", [Some(_), Some(Statistic)] | [Some(Statistic), Some(_)]) => Normalized,
        ("Mul", [Some(Normalized), None] | [None, Some(Normalized)]) => Weighted,
        _ => Other,
    })
}

/// Whether it has zeros and ones and nothing else, or numbers that shut a softmax off.
fn is_mask(values: &[f32]) -> bool {
    const SHUT: f32 = -1e4;
    let is_binary = values.iter().all(|&value| value == 0.0 || value == 1.0);
    is_binary && values.contains(&0.0) && values.contains(&1.0) || values.iter().any(|&value| value <= SHUT)
}

/// Tables of positions and of rotations begin each row with the sine or the cosine of its number.
fn is_table_of_sines(shape: &[usize], values: &[f32]) -> bool {
    /// What bf16 rounds away.
    const TOLERANCE: f64 = 4e-3;
    let width = shape.last().copied().unwrap_or(1).max(1);
    let follows = |wave: fn(f64) -> f64| {
        // One of the first two rows may be zeroed for padding.
        let mut rows = values.iter().step_by(width).enumerate().skip(2);
        rows.all(|(row, &value)| (f64::from(value) - wave(row as f64)).abs() < TOLERANCE)
    };
    values.len() / width > 2 && (follows(libm::sin) || follows(libm::cos))
}
