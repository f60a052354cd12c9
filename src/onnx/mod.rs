//! ONNX files as models on our own graph, so that they are fused, run on any device, and can be trained.
//!
//! [`Model`] takes any file when the program runs. [`onnx!`](crate::onnx!) reads a file's signature when it is compiled, and
//! gives a model with a typed `forward`. `docs/onnx.md` lists the operators.

mod call;
mod constant;
mod element;
mod files;
mod fold;
mod functions;
mod graph;
mod half;
mod import;
mod item;
mod minifloat;
mod ops;
mod origin;
mod packed;
mod proto;
mod quantized;
mod signature;
mod tensors;
mod trainable;
mod value;
mod weights;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use call::Call;
pub use element::ElementType;
pub use files::save_npz;
use graph::{Graph, OwnFunction, Run};
use import::Importer;
use prost::Message;
pub use signature::Port;
pub use value::Value;
use weights::{Holder, Weight};

use crate::backend::Bytes;
use crate::error::{Error, Result};
use crate::module::Stream;
use crate::tensor::shape_error;
use crate::{Module, Rng, Visitor};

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
pub struct Operators(BTreeMap<String, OwnFunction>);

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
        let function = move |call: &Call| build(call)?.iter().map(Value::edge).collect();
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
    /// Whether floats of 16 bits are computed in f32.
    widens: bool,
    is_random: bool,
}

/// A model from an ONNX file. Its parameters are the file's tensors of floats, under their names there. The weights
/// and biases of products, convolutions, norms and lookups train, and the others are frozen.
#[derive(Clone)]
pub struct Model {
    program: Arc<Program>,
    weights: Vec<Weight>,
    /// For random operators without a seed.
    stream: Stream,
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
        if self.program.is_random {
            visitor.child("stream", &self.stream);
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
        let path = path.as_ref();
        let bytes = Bytes::of_file(path).map_err(Error::io("read", path))?;
        Self::decode(path, Some(path), &bytes, operators).map_err(|error| about(path, error))
    }

    /// A file that is in memory, as from `include_bytes!`. `name` stands for its path in messages.
    ///
    /// # Errors
    /// As for [`open`](Self::open), and if it has external data.
    pub fn from_bytes(name: &str, bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        Self::from_bytes_with(name, bytes, &Operators::new())
    }

    /// The same with operators of one's own.
    ///
    /// # Errors
    /// As for [`from_bytes`](Self::from_bytes).
    pub fn from_bytes_with(
        name: &str,
        bytes: impl Into<Cow<'static, [u8]>>,
        operators: &Operators,
    ) -> Result<Self> {
        let name = Path::new(name);
        Self::decode(name, None, &Bytes::new(bytes), operators).map_err(|error| about(name, error))
    }

    /// External data lies beside `file`.
    fn decode(name: &Path, file: Option<&Path>, contents: &Bytes, operators: &Operators) -> Result<Self> {
        let model = proto::Model::decode(prost::bytes::Bytes::from_owner(contents.clone()));
        let model = model
            .map_err(|error| Error::custom(format_args!("it is no ONNX file, or is damaged: {error}")))?;
        let opset = import::opset(&model)?;
        let mut source = model.graph.ok_or_else(|| Error::custom("it is no ONNX file: it has no graph"))?;
        functions::inline(&mut source, &model.functions, operators)?;
        import::refuse_unknown(&source, operators, opset)?;
        let inputs = import::given_inputs(&source).map(Port::new).collect::<Result<_>>()?;
        let outputs = source.outputs.iter().map(Port::new).collect::<Result<_>>()?;
        let nodes = import::list_nodes(&source.nodes);
        let is_random = nodes.iter().any(|node| ops::is_random(&node.operator));
        // These must get the very types that the file names.
        let widens = operators.0.is_empty() && nodes.iter().all(|node| node.operator != "BitCast");

        let reader = tensors::Reader::new(file, contents);
        let mut importer = Importer { reader, operators, scopes: Vec::new(), edges: 0, weights: Vec::new() };
        let mut graph = importer.graph(&source)?;
        if widens {
            half::widen_stored(&mut graph, &mut importer.weights)?;
        }
        quantized::pack(&mut graph, &importer.weights, operators)?;
        graph.for_each(&mut |graph| {
            graph.release_after_last_use();
            Ok(())
        })?;
        let (path, edges) = (name.to_owned(), importer.edges);
        Ok(Self {
            program: Arc::new(Program { path, inputs, outputs, graph, edges, opset, widens, is_random }),
            weights: importer.weights,
            stream: Stream::new(&mut Rng::new(RandomState::new().hash_one(()))),
        })
    }

    /// Makes its random operators draw from `rng`, so that a run can be repeated. Otherwise their seed comes from the system.
    pub fn seed(&mut self, rng: &mut Rng) {
        self.stream = Stream::new(rng);
    }

    /// What it takes, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.program.inputs
    }

    /// What it gives, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.program.outputs
    }

    /// Builds its outputs, which are as lazy as any tensor. Only a value that decides a shape or a branch is evaluated now, and
    /// what a long loop carries.
    ///
    /// # Errors
    /// If the inputs do not fit the signature, or an operator cannot take what it is given.
    pub fn forward(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let Program { ref path, ref graph, edges, opset, widens, .. } = *self.program;
        signature::check(self.inputs(), inputs).map_err(|problem| Error::file(path, problem))?;
        let mut run =
            Run { edges: vec![None; edges], opset, stream: &self.stream, widens, trips: 0, steps: 0 };
        for weight in &self.weights {
            run.edges[weight.edge] = Some(weight.read().into());
        }
        let build = || {
            let items =
                inputs.iter().zip(self.inputs()).map(|(input, port)| input.cast(port.element_type()).item());
            graph.build(items.collect::<Result<_>>()?, &mut run)
        };
        let outputs = shape_error::attempt(build).map_err(Error::custom).flatten();
        let as_declared = |(item, port): (&item::Item, &Port)| match half::is_half(port.dtype()) {
            true => Value::from(item).cast(port.element_type()),
            false => Value::from(item),
        };
        Ok(outputs.map_err(|error| about(path, error))?.iter().zip(self.outputs()).map(as_declared).collect())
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
