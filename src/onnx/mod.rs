//! ONNX files as models on our own graph, so that they are fused, run on any device, and can be trained.
//!
//! [`Model`] takes any file when the program runs. [`onnx!`](crate::onnx!) reads a file's signature when it is compiled, and
//! gives a model with a typed `forward`. `docs/onnx.md` lists the operators.

mod call;
mod constant;
mod element;
mod files;
mod fold;
mod graph;
mod import;
mod minifloat;
mod ops;
mod origin;
mod proto;
mod signature;
mod tensors;
mod trainable;
mod value;
mod weights;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use call::Call;
pub use element::ElementType;
pub use files::save_npz;
use graph::{Function, Graph};
use import::Importer;
use prost::Message;
pub use signature::Port;
use value::Edge;
pub use value::Value;
use weights::{Holder, Weight};

use crate::backend::Bytes;
use crate::error::{Error, Result};
use crate::tensor::shape_error;
use crate::{Module, Visitor};

/// Operators of one's own, which come before the library's.
///
/// ```
/// # use shapewise::{onnx::Operators, prelude::*};
/// let operators = Operators::new().with("com.example.Scale", |call| {
///     let x = call.input(0).ok_or_else(|| Error::custom("it needs an input"))?.typed::<Any, f32>()?;
///     Ok(vec![(x * call.float("factor")?.unwrap_or(1.0)).into()])
/// });
/// ```
#[derive(Clone, Default)]
pub struct Operators(BTreeMap<String, Function>);

crate::opaque::debug_as_name!([] Operators);

impl Operators {
    /// With none.
    pub fn new() -> Self {
        Self::default()
    }

    /// With one more, which builds a node's outputs. Its name has its domain and a dot before it, unless that is ONNX's own.
    #[must_use]
    pub fn with(
        mut self,
        name: &str,
        build: impl Fn(&Call) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> Self {
        let function = move |call: &Call| Ok(build(call)?.iter().map(Edge::from).collect());
        self.0.insert(name.to_owned(), Arc::new(function));
        self
    }
}

/// All of a model that its clones share.
struct Program {
    path: PathBuf,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    graph: Graph,
    edges: usize,
    opset: i64,
}

/// A model from an ONNX file. Its parameters are the file's tensors of floats, under their names there. The weights
/// and biases of products, convolutions, norms and lookups train, and the others are frozen.
#[derive(Clone)]
pub struct Model {
    program: Arc<Program>,
    weights: Vec<Weight>,
}

crate::opaque::debug_as_name!([] Model);

#[diagnostic::do_not_recommend]
impl Module for Model {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for Weight { name, holder, .. } in &self.weights {
            match holder {
                Holder::Param(param) => visitor.child(name, param),
                Holder::Buffer(buffer) => visitor.child(name, buffer),
            }
        }
    }
}

/// `error` with the file's name, unless it says that memory has run out.
fn about(path: &Path, error: Error) -> Error {
    if let Error::OutOfMemory { .. } = error { error } else { Error::file(path, error.to_string()) }
}

impl Model {
    /// Reads a file, and any external data beside it.
    ///
    /// # Errors
    /// If it is unreadable or damaged, or has operators that are not implemented, all of which it names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &Operators::new())
    }

    /// The same with operators of one's own.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_with(path: impl AsRef<Path>, operators: &Operators) -> Result<Self> {
        struct Mapped(Bytes);
        impl AsRef<[u8]> for Mapped {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let path = path.as_ref();
        let bytes = Bytes::of_file(path).map_err(Error::io("read", path))?;
        let model = proto::Model::decode(prost::bytes::Bytes::from_owner(Mapped(bytes.clone())));
        let model = model
            .map_err(|error| Error::file(path, format!("it is no ONNX file, or is damaged: {error}")))?;
        Self::import(&model, path, &bytes, operators).map_err(|error| about(path, error))
    }

    fn import(model: &proto::Model, path: &Path, contents: &Bytes, operators: &Operators) -> Result<Self> {
        let source =
            model.graph.as_ref().ok_or_else(|| Error::custom("it is no ONNX file: it has no graph"))?;
        let opset = import::opset(model)?;
        import::refuse_unknown(source, &model.functions, operators, opset)?;
        // Older files list their weights among the inputs.
        let stored: HashSet<&str> = source.initializers.iter().map(|tensor| &tensor.name[..]).collect();
        let given = || source.inputs.iter().filter(|input| !stored.contains(&input.name[..]));
        let inputs = given().map(Port::new).collect::<Result<_>>()?;
        let outputs = source.outputs.iter().map(Port::new).collect::<Result<_>>()?;

        let reader = tensors::Reader::new(path, contents);
        let mut importer =
            Importer { reader, operators, scopes: vec![HashMap::new()], edges: 0, weights: Vec::new() };
        // So the inputs are the first edges.
        given().try_for_each(|input| importer.define(&input.name).map(drop))?;
        let graph = importer.graph(source)?;
        let program = Program { path: path.to_owned(), inputs, outputs, graph, edges: importer.edges, opset };
        Ok(Self { program: Arc::new(program), weights: importer.weights })
    }

    /// What it takes, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.program.inputs
    }

    /// What it gives, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.program.outputs
    }

    /// Builds its outputs, which are as lazy as any tensor. Only a value that decides a shape is evaluated now.
    ///
    /// # Errors
    /// If the inputs do not fit the signature, or an operator cannot take what it is given.
    pub fn forward(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let Program { path, graph, opset, .. } = &*self.program;
        signature::check(self.inputs(), inputs).map_err(|problem| Error::file(path, problem))?;
        let mut edges: Vec<Option<Edge>> = inputs
            .iter()
            .zip(self.inputs())
            .map(|(input, port)| Some((&input.cast(port.element_type())).into()))
            .collect();
        edges.resize(self.program.edges, None);
        for weight in &self.weights {
            edges[weight.edge] = Some(weight.read());
        }
        let outputs =
            shape_error::attempt(|| graph.build(&mut edges, *opset)).map_err(Error::custom).flatten();
        Ok(outputs.map_err(|error| about(path, error))?.iter().map(Value::from).collect())
    }
}

/// For the macro: the model, if its signature is still the one that was compiled.
#[doc(hidden)]
pub fn __expect(model: Model, inputs: &[&str], outputs: &[&str]) -> Result<Model> {
    for (ports, names) in [(model.inputs(), inputs), (model.outputs(), outputs)] {
        if !ports.iter().map(Port::name).eq(names.iter().copied()) {
            let found: Vec<&str> = ports.iter().map(Port::name).collect();
            return Err(Error::file(
                &model.program.path,
                format!("it has {found:?}, and the program was built for {names:?}"),
            ));
        }
    }
    Ok(model)
}
