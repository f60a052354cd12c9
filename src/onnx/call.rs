//! What an operator is given: its inputs and its attributes.

use std::fmt::Display;

use smallvec::SmallVec;

use super::constant::Constant;
use super::graph::{Attribute, Graph, Run, Step};
use super::value::{Edge, Value};
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Dims};
use crate::module::Stream;
use crate::tensor::raw;

pub(super) fn fail<T>(problem: impl Display) -> Result<T> {
    Err(Error::custom(problem))
}

/// One that does not fit is out of range all the same.
pub(super) fn as_axis(index: i64) -> isize {
    index.try_into().unwrap_or(isize::MAX)
}

/// One of `len` places, of which a negative number counts from the end.
pub(super) fn position(index: i64, len: usize) -> Result<usize> {
    match raw::position(as_axis(index), len) {
        Some(place) => Ok(place),
        None => fail(format_args!("{index} is out of range for {len} axes or places")),
    }
}

/// The same for several, none of which may come twice.
pub(super) fn positions(indices: &[i64], len: usize) -> Result<Dims> {
    let mut places = Dims::new();
    for &index in indices {
        match position(index, len)? {
            place if places.contains(&place) => return fail(format_args!("the axis {index} comes twice")),
            place => places.push(place),
        }
    }
    Ok(places)
}

/// One use of an operator. A method for an attribute gives `None` if the node lacks it, and an error if it is of
/// another kind.
pub struct Call<'a> {
    pub(super) step: &'a Step,
    pub(super) edges: SmallVec<[Option<&'a Edge>; 8]>,
    /// That of ONNX's own operators.
    pub(super) opset: i64,
    pub(super) stream: &'a Stream,
    /// How many trips the model's loops have begun.
    pub(super) trips: u64,
}

crate::opaque::debug_as_name!([] Call<'_>);

macro_rules! attributes {
    ($($(#[$doc:meta])* $vis:vis $name:ident -> $type:ty, $kind:literal: $pattern:pat => $value:expr;)*) => {$(
        $(#[$doc])*
        #[allow(clippy::missing_errors_doc, reason = "the type's docs say it once")]
        $vis fn $name(&self, attribute: &str) -> Result<Option<$type>> {
            match self.attribute(attribute) {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(_) => fail(format_args!("the attribute `{attribute}` must be {}", $kind)),
            }
        }
    )*};
}

impl<'a> Call<'a> {
    pub(super) fn new(step: &'a Step, edges: SmallVec<[Option<&'a Edge>; 8]>, run: &Run<'a>) -> Self {
        Self { step, edges, opset: run.opset, stream: run.stream, trips: run.trips }
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        self.step.attributes.iter().find(|(own, _)| own == name).map(|(_, attribute)| attribute)
    }

    pub(super) fn graph(&self, attribute: &str) -> Result<&'a Graph> {
        match self.attribute(attribute) {
            Some(Attribute::Graph(graph)) => Ok(graph),
            _ => fail(format_args!("it has no graph `{attribute}`")),
        }
    }

    attributes! {
        /// An attribute that is a whole number.
        pub int -> i64, "a whole number": Attribute::Int(value) => *value;
        /// One that is a list of those.
        pub ints -> &'a [i64], "whole numbers": Attribute::Ints(values) => values;
        /// One that is a float.
        pub float -> f32, "a float": Attribute::Float(value) => *value;
        /// One that is a list of those.
        pub floats -> &'a [f32], "floats": Attribute::Floats(values) => values;
        /// One that is a string.
        pub text -> &'a str, "a string": Attribute::Text(text) => text;
        pub(super) texts -> &'a [String], "strings": Attribute::Texts(texts) => texts;
        pub(super) tensor -> Edge, "a tensor": Attribute::Tensor(tensor) => Constant::edge(tensor);
    }

    /// The input at a position, unless the node leaves it out.
    pub fn input(&self, at: usize) -> Option<Value> {
        self.edges.get(at).copied().flatten().map(Value::from)
    }

    pub(super) fn edge(&self, at: usize) -> Result<&'a Edge> {
        self.edges
            .get(at)
            .copied()
            .flatten()
            .map_or_else(|| fail(format_args!("its input {at} is missing")), Ok)
    }

    pub(super) fn node(&self, at: usize) -> Result<&'a Node> {
        self.edge(at).map(Edge::node)
    }

    pub(super) fn optional(&self, at: usize) -> Option<&'a Node> {
        self.edges.get(at).copied().flatten().map(Edge::node)
    }

    /// At least one.
    pub(super) fn nodes(&self) -> Result<Vec<&'a Node>> {
        (0..self.edges.len().max(1)).map(|at| self.node(at)).collect()
    }

    /// An input that must be of floats.
    pub(super) fn real(&self, at: usize) -> Result<&'a Node> {
        let node = self.node(at)?;
        if node.dtype().is_float() {
            Ok(node)
        } else {
            fail(format_args!("it is not implemented for {}", node.dtype()))
        }
    }

    /// The same with `N` axes, and their sizes.
    pub(super) fn ranked<const N: usize>(&self, at: usize) -> Result<(&'a Node, [usize; N])> {
        let node = self.node(at)?;
        let sizes = node.shape().try_into();
        sizes
            .map(|sizes| (node, sizes))
            .or_else(|_| fail(format_args!("its input {at} must have {N} axes, but is {:?}", node.shape())))
    }

    /// The values of an input that decides shapes. An empty list counts as left out.
    pub(super) fn int_input(&self, at: usize) -> Result<Option<Vec<i64>>> {
        let values = self.edges.get(at).copied().flatten().map(Edge::values).transpose()?;
        let whole = |value: &crate::ir::Scalar| value.to_int().clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Ok(values.filter(|values| !values.is_empty()).map(|values| values.iter().map(whole).collect()))
    }

    pub(super) fn float_input(&self, at: usize) -> Result<Option<Vec<f64>>> {
        let values = self.edges.get(at).copied().flatten().map(Edge::values).transpose()?;
        Ok(values
            .filter(|values| !values.is_empty())
            .map(|values| values.iter().map(|value| value.to_f64()).collect()))
    }

    /// For a list that must be there, and may be empty.
    pub(super) fn list(&self, at: usize) -> Result<Vec<i64>> {
        self.edge(at).and_then(|_| self.int_input(at)).map(Option::unwrap_or_default)
    }

    /// An input of one whole number.
    pub(super) fn one_int(&self, at: usize, default: Option<i64>) -> Result<i64> {
        match (self.int_input(at)?.as_deref(), default) {
            (Some(&[only]), _) | (None, Some(only)) => Ok(only),
            _ => fail(format_args!("its input {at} must be one number")),
        }
    }

    /// A list that earlier opsets have as an attribute, and later ones as an input.
    pub(super) fn moved_list(&self, attribute: &str, at: usize) -> Result<Option<Vec<i64>>> {
        self.ints(attribute)?.map_or_else(|| self.int_input(at), |list| Ok(Some(list.to_vec())))
    }

    /// The same for a list that must be there.
    pub(super) fn required_list(&self, attribute: &str, at: usize) -> Result<Vec<i64>> {
        self.ints(attribute)?.map_or_else(|| self.list(at), |list| Ok(list.to_vec()))
    }

    /// An input of one float, which earlier opsets have as an attribute.
    pub(super) fn moved_float(&self, attribute: &str, at: usize) -> Result<Option<Node>> {
        let constant = self.float(attribute)?.map(|value| Node::constant(value.into(), &[], DType::F32));
        Ok(constant.or_else(|| self.optional(at).cloned()))
    }

    pub(super) fn flag(&self, attribute: &str, default: bool) -> Result<bool> {
        Ok(self.int(attribute)?.map_or(default, |value| value != 0))
    }

    pub(super) fn number(&self, attribute: &str, default: f64) -> Result<f64> {
        Ok(self.float(attribute)?.map_or(default, f64::from))
    }

    /// An attribute of at least 1.
    pub(super) fn count(&self, attribute: &str, default: Option<i64>) -> Result<usize> {
        match self.int(attribute)?.or(default) {
            Some(count @ 1..=0x7fff_ffff) => Ok(count as usize),
            other => fail(format_args!("the attribute `{attribute}` must be at least 1, but is {other:?}")),
        }
    }

    pub(super) fn axis(&self, attribute: &str, default: i64, rank: usize) -> Result<usize> {
        position(self.int(attribute)?.unwrap_or(default), rank)
    }

    /// One of some strings, of which the first is the default.
    pub(super) fn choice(&self, attribute: &str, known: &[&'static str]) -> Result<&'static str> {
        let chosen = self.text(attribute)?.unwrap_or(known[0]);
        let found = known.iter().copied().find(|&known| known == chosen);
        found.map_or_else(|| fail(format_args!("`{attribute}` is {chosen:?}, which is not implemented")), Ok)
    }

    /// Whether the node has a use for one of its outputs.
    pub(super) fn wants(&self, output: usize) -> bool {
        self.step.outputs.get(output).is_some_and(Option::is_some)
    }
}
