//! A model's graph, with numbers for its names and a function for each node. Running it builds our own graph.

use std::collections::HashSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::call::{Call, fail};
use super::constant::Constant;
use super::fold::Folder;
use super::half;
use super::item::Item;
use super::ops::{self, Outputs};
use super::signature::Port;
use crate::error::{Error, Result, short_name};
use crate::module::Stream;

pub(super) type OwnFunction = Arc<dyn Fn(&Call) -> Result<Outputs> + Send + Sync>;

/// What builds a node's outputs.
#[derive(Clone)]
pub(super) enum Function {
    OnTensors(fn(&Call) -> Result<Outputs>),
    /// A user's.
    Own(OwnFunction),
    /// For an operator that runs a graph, or takes or gives more than tensors. It gets all its inputs besides the call.
    OnItems(fn(&Call, &[Option<Item>], &mut Run) -> Result<Vec<Item>>),
}

pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Texts(Vec<String>),
    Tensor(Constant),
    Graph(Graph),
    /// That of an absent optional value, which nothing depends on.
    Type,
}

pub(super) struct Step {
    pub name: String,
    pub operator: String,
    pub function: Function,
    pub folder: Option<Folder>,
    pub attributes: Vec<(String, Attribute)>,
    /// `None` for those that are left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
    /// The edges that no later step reads. An evaluation would keep the values of all that are still held.
    pub released: Vec<usize>,
}

/// The edges of a branch or of a loop's body are numbered along with those of the graph around it.
#[derive(Default)]
pub(super) struct Graph {
    /// Those before it belong to the graphs around it.
    pub first_edge: usize,
    pub inputs: Vec<usize>,
    pub constants: Vec<(usize, Constant)>,
    pub steps: Vec<Step>,
    pub outputs: Vec<usize>,
    /// What the file says of each output, if anything.
    pub output_ports: Vec<Option<Port>>,
}

/// One call of a model.
pub(super) struct Run<'a> {
    pub edges: Vec<Option<Item>>,
    /// That of ONNX's own operators.
    pub opset: i64,
    pub stream: &'a Stream,
    /// Whether floats of 16 bits become f32.
    pub widens: bool,
    /// How often a loop's body has been begun.
    pub trips: u64,
    /// How many steps have been built.
    pub steps: u64,
}

impl Run<'_> {
    fn set(&mut self, edge: usize, item: Item) {
        self.edges[edge] = Some(if self.widens { half::widened(item) } else { item });
    }
}

impl Graph {
    /// Calls `visit` on it, and then on each graph inside it.
    pub fn for_each(&mut self, visit: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        visit(self)?;
        for (_, attribute) in self.steps.iter_mut().flat_map(|step| &mut step.attributes) {
            if let Attribute::Graph(inner) = attribute {
                inner.for_each(visit)?;
            }
        }
        Ok(())
    }

    /// Notes where each of its own edges is used for the last time.
    pub fn release_after_last_use(&mut self) {
        let mut needed_later: HashSet<usize> = self.outputs.iter().copied().collect();
        for step in self.steps.iter_mut().rev() {
            let mut used = Vec::new();
            step.list_edges(&mut used);
            for edge in used {
                if edge >= self.first_edge && needed_later.insert(edge) {
                    step.released.push(edge);
                }
            }
        }
    }

    /// Whether an output is always one of its inputs, or a constant.
    pub fn never_changes(&self, input: usize, output: usize) -> bool {
        let (Some(&input), Some(&(mut edge))) = (self.inputs.get(input), self.outputs.get(output)) else {
            return false;
        };
        for step in self.steps.iter().rev() {
            if step.outputs.contains(&Some(edge)) {
                match (&step.operator[..], &step.inputs[..]) {
                    ("Identity" | "Cast", &[Some(source)]) => edge = source,
                    (other, _) => return other == "Constant",
                }
            }
        }
        edge == input || !self.inputs.contains(&edge)
    }

    /// `run` has all that it reads from outside.
    pub fn build(&self, inputs: Vec<Item>, run: &mut Run) -> Result<Vec<Item>> {
        if inputs.len() != self.inputs.len() {
            return fail(format_args!(
                "its graph takes {} inputs, but is given {}",
                self.inputs.len(),
                inputs.len()
            ));
        }
        for (&edge, input) in self.inputs.iter().zip(inputs) {
            run.set(edge, input);
        }
        for (edge, constant) in &self.constants {
            run.edges[*edge] = Some(constant.edge().into());
        }
        for step in &self.steps {
            step.build(run).map_err(|error| match error {
                Error::OutOfMemory { .. } => error,
                error => Error::custom(format_args!(
                    "at the {} `{}`: {error}",
                    step.operator,
                    short_name(&step.name)
                )),
            })?;
        }
        Ok(self
            .outputs
            .iter()
            .map(|&edge| run.edges[edge].clone().expect("each name has been found"))
            .collect())
    }
}

impl Step {
    /// All that it or its graphs read or write.
    fn list_edges(&self, edges: &mut Vec<usize>) {
        edges.extend(self.inputs.iter().chain(&self.outputs).flatten());
        for (_, attribute) in &self.attributes {
            if let Attribute::Graph(graph) = attribute {
                graph.steps.iter().for_each(|step| step.list_edges(edges));
                edges.extend(&graph.outputs);
            }
        }
    }

    fn build(&self, run: &mut Run) -> Result<()> {
        run.steps += 1;
        match &self.function {
            Function::OnTensors(function) => self.store(self.on_tensors(function, run)?, run),
            Function::Own(function) => self.store(self.on_tensors(function.as_ref(), run)?, run),
            Function::OnItems(function) => {
                let items: Vec<Option<Item>> = self.inputs(run).map(Option::<&Item>::cloned).collect();
                let edges = items.iter().map(|item| match item {
                    Some(Item::Tensor(edge)) => Some(edge),
                    _ => None,
                });
                let outputs = function(&Call::new(self, edges.collect(), run), &items, run)?;
                self.store(outputs, run)
            }
        }
    }

    fn inputs<'a>(&self, run: &'a Run) -> impl Iterator<Item = Option<&'a Item>> {
        self.inputs.iter().map(|input| input.and_then(|edge| run.edges[edge].as_ref()))
    }

    fn on_tensors(&self, function: &dyn Fn(&Call) -> Result<Outputs>, run: &Run) -> Result<Outputs> {
        let edges = self.inputs(run).map(|item| item.map(Item::tensor).transpose());
        let call = Call::new(self, edges.collect::<Result<_>>()?, run);
        let has_narrow_type = call.edges.iter().flatten().any(|edge| edge.narrow_type().is_some());
        let folded = self.folder.filter(|_| !call.edges.is_empty() && !has_narrow_type).and_then(|fold| {
            let smalls = call.edges.iter().map(|edge| edge.and_then(|edge| edge.small.as_ref()));
            fold(&call, &smalls.collect::<Option<SmallVec<[_; 8]>>>()?)
        });
        if let Some(small) = folded {
            return Ok(smallvec::smallvec![small.into()]);
        }
        let mut outputs = function(&call)?;
        if has_narrow_type && !matches!(self.function, Function::Own(_)) {
            ops::pass_on_type(&self.operator, &call, &mut outputs);
        }
        Ok(outputs)
    }

    fn store(&self, outputs: impl IntoIterator<Item: Into<Item>>, run: &mut Run) -> Result<()> {
        let mut outputs = outputs.into_iter();
        for edge in &self.outputs {
            match (edge, outputs.next()) {
                (Some(_), None) => return fail("it gives fewer outputs than the node has"),
                (Some(edge), Some(output)) => run.set(*edge, output.into()),
                (None, _) => {}
            }
        }
        for &edge in &self.released {
            run.edges[edge] = None;
        }
        Ok(())
    }
}
