//! A model's graph, with numbers for its names and a function for each node. Running it builds our own graph.

use std::sync::Arc;

use smallvec::SmallVec;

use super::call::{Call, fail};
use super::constant::Constant;
use super::fold::Folder;
use super::ops::{self, Outputs};
use super::value::Edge;
use crate::error::{Error, Result, short_name};

pub(super) type Function = Arc<dyn Fn(&Call) -> Result<Outputs> + Send + Sync>;

pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Texts(Vec<String>),
    Tensor(Constant),
    Graph(Graph),
}

pub(super) struct Step {
    pub name: String,
    pub operator: String,
    /// `None` for `If`, which runs one of its graphs.
    pub function: Option<Function>,
    pub folder: Option<Folder>,
    pub attributes: Vec<(String, Attribute)>,
    /// `None` for those that are left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
}

/// A branch's edges are numbered along with those of the graph around it.
#[derive(Default)]
pub(super) struct Graph {
    pub constants: Vec<(usize, Constant)>,
    pub steps: Vec<Step>,
    pub outputs: Vec<usize>,
}

impl Graph {
    /// `edges` has all that it reads from outside.
    pub fn build(&self, edges: &mut [Option<Edge>], opset: i64) -> Result<Outputs> {
        for (edge, constant) in &self.constants {
            edges[*edge] = Some(constant.edge());
        }
        for step in &self.steps {
            let blame = |error| match error {
                Error::OutOfMemory { .. } => error,
                error => Error::custom(format_args!(
                    "at the {} `{}`: {error}",
                    step.operator,
                    short_name(&step.name)
                )),
            };
            let mut outputs = step.build(edges, opset).map_err(blame)?.into_iter();
            for edge in &step.outputs {
                match (edge, outputs.next()) {
                    (Some(_), None) => {
                        return fail("it gives fewer outputs than the node has").map_err(blame);
                    }
                    (Some(edge), output) => edges[*edge] = output,
                    (None, _) => {}
                }
            }
        }
        Ok(self.outputs.iter().map(|&edge| edges[edge].clone().expect("each name has been found")).collect())
    }
}

impl Step {
    fn build(&self, edges: &mut [Option<Edge>], opset: i64) -> Result<Outputs> {
        let inputs = self.inputs.iter().map(|input| input.and_then(|edge| edges[edge].as_ref())).collect();
        let call = Call { step: self, edges: inputs, opset };
        let Some(function) = &self.function else {
            let name = if call.one_int(0, None)? != 0 { "then_branch" } else { "else_branch" };
            drop(call);
            return match self.attributes.iter().find(|(own, _)| own == name) {
                Some((_, Attribute::Graph(branch))) => branch.build(edges, opset),
                _ => fail(format_args!("it has no `{name}`")),
            };
        };
        let has_narrow_type = call.edges.iter().flatten().any(|edge| edge.narrow_type().is_some());
        let folded = self.folder.filter(|_| !call.edges.is_empty() && !has_narrow_type).and_then(|fold| {
            let smalls = call.edges.iter().map(|edge| edge.and_then(|edge| edge.small.as_ref()));
            fold(&call, &smalls.collect::<Option<SmallVec<[_; 8]>>>()?)
        });
        let mut outputs =
            folded.map_or_else(|| function(&call), |small| Ok(smallvec::smallvec![small.into()]))?;
        if has_narrow_type {
            ops::pass_on_type(&self.operator, &call, &mut outputs);
        }
        Ok(outputs)
    }
}
