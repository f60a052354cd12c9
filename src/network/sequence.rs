//! A sequence of layers from a config, and its file.

use std::fmt;
use std::path::Path;

use serde::Deserialize;

use super::layer::{Layer, LayerContext};
use super::limits::{MAX_LAYERS, MAX_PARAMETERS, check_example, check_layers};
use super::{Config, Registry};
use crate::error::{Error, Result};
use crate::io::{OwnFormat, TensorFile};
use crate::ir::Element;
use crate::module::Conversion;
use crate::module::{Forward, Module, Visitor, evaluating, named_params, weights};
use crate::shape::{Shape, Sizes};
use crate::tensor::{DynTensor, Rng, Tensor, raw, shape_error};

const ARCHITECTURE: &str = "shapewise.architecture";

/// A sequence of layers, built from a [`Config`] through a [`Registry`].
///
/// It takes a batch of any element type and gives a [`DynTensor`]. Its parameters have the paths that they would
/// have in a tuple of the same layers, or in PyTorch's `Sequential`.
pub struct Network {
    config: Config,
    /// With their names.
    layers: Vec<(String, Box<dyn Layer>)>,
    input: Vec<usize>,
    output: Vec<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    input: Vec<usize>,
    layers: Vec<serde_json::Value>,
}

impl Network {
    /// Builds the layers, and checks that each takes what the one before it gives. It computes nothing.
    ///
    /// `config` has `input`, the sizes of one example, and a list of `layers`.
    ///
    /// # Errors
    /// If a name or a field is unknown, shapes do not fit, or it is beyond the limits in `docs/plugins.md`. The error
    /// has the layer's position, name and place.
    pub fn new(config: &Config, registry: &Registry, rng: &mut Rng) -> Result<Self> {
        let Outline { input, layers } = config.parse()?;
        if layers.is_empty() {
            return Err(config.get("layers")?.error("a network needs at least one layer"));
        }
        if let Err(error) = check_layers(layers.len(), MAX_LAYERS) {
            return Err(config.get("layers")?.error(error));
        }
        if let Err(error) = check_example(&input) {
            return Err(config.get("input")?.error(error));
        }
        let mut parameters = 0;
        let mut network = Self { config: config.clone(), layers: Vec::new(), output: input.clone(), input };
        for (position, config) in config.get("layers")?.items().enumerate() {
            let (name, settings) = config.component()?;
            let plugin = registry.layers.get(&name).map_err(|error| config.error(error))?;
            let mut context = LayerContext { input: &network.output, rng, registry };
            let blame = |error| config.blame(format_args!("layer {position} (`{name}`)"), error);
            let built = shape_error::attempt(|| plugin.0(&settings, &mut context));
            let mut layer = built.map_err(Error::model_failed).flatten().map_err(blame)?;
            parameters += named_params(&*layer).len();
            if parameters > MAX_PARAMETERS {
                let problem = format!(
                    "with it there are more than {MAX_PARAMETERS} parameters and buffers, which is the limit"
                );
                return Err(blame(Error::unsupported(problem)));
            }
            let output = try_out(&mut *layer, context.input).map_err(blame)?;
            network.output = output;
            network.layers.push((name, layer));
        }
        Ok(network)
    }

    /// What it was built from.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The sizes of one example, as the config gives them.
    pub fn input_sizes(&self) -> &[usize] {
        &self.input
    }

    /// The sizes of the output for one such example.
    pub fn output_sizes(&self) -> &[usize] {
        &self.output
    }

    /// [`forward`](Forward::forward) for input whose sizes are not known to fit. Sizes other than the config's are
    /// fine where the layers allow them, as with the length of a sequence.
    ///
    /// # Errors
    /// If the number of axes differs, or a layer cannot take the sizes. The error names it.
    pub fn try_forward<S: Shape, T: Element>(&self, input: &Tensor<S, T>) -> Result<DynTensor> {
        self.run(input.cast().into_dyn())
    }

    fn run(&self, input: DynTensor) -> Result<DynTensor> {
        // A layer would take some other axis for the batch, and could mix the examples.
        if input.node().rank() != 1 + self.input.len() {
            let problem =
                format!("it takes a batch of examples like {:?}, but is given {}", self.input, input.raw);
            return Err(Error::shape("Network", problem));
        }
        let mut x = input;
        for (position, (name, layer)) in self.layers.iter().enumerate() {
            let output = shape_error::attempt(|| layer.run(&x)).map_err(Error::model_failed).flatten();
            x = output
                .map_err(|error| Error::shape("Network", format!("layer {position} (`{name}`): {error}")))?;
        }
        Ok(x)
    }

    /// Saves the config, the parameters and the buffers in one safetensors file, with a checksum.
    ///
    /// # Errors
    /// If it cannot be written. A file that was there is then as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        weights::named(&named_params(self))
            .with_metadata(ARCHITECTURE, self.config.to_string())
            .save_as(OwnFormat::NETWORK, path.as_ref())
    }

    /// Builds a saved network again and loads its weights. It is in evaluation mode.
    ///
    /// # Errors
    /// If the file is unreadable, damaged or from a newer release, or needs a layer that `registry` lacks.
    pub fn load(path: impl AsRef<Path>, registry: &Registry) -> Result<Self> {
        Self::load_from(&TensorFile::open(path)?, registry)
    }

    /// [`load`](Self::load) for a file that is open already, such as one that the program embeds.
    ///
    /// # Errors
    /// As for `load`.
    pub fn load_from(file: &TensorFile, registry: &Registry) -> Result<Self> {
        // Before the architecture is trusted.
        file.verify()?;
        let Some(architecture) = file.metadata().get(ARCHITECTURE).filter(|_| file.is(OwnFormat::NETWORK))
        else {
            return Err(Error::file(
                file.path(),
                "it holds no architecture; build the network, and use `load_weights`",
            ));
        };
        let name = format!("the architecture in {}", file.path().display());
        let mut network =
            Self::new(&Config::from_named_json(&name, architecture)?, registry, &mut Rng::new(0))?;
        weights::load_as(named_params(&network), file, Conversion::restoring(file))?;
        network.set_training(false);
        Ok(network)
    }
}

/// The sizes of what `layer` gives for one example. In evaluation mode, the trial uses up no random numbers.
fn try_out(layer: &mut dyn Layer, input: &[usize]) -> Result<Vec<usize>> {
    // Not 1, which would broadcast, nor a size that another axis could pass for.
    let examples = (7..).find(|size| !input.contains(size)).unwrap_or_default();
    let batch = DynTensor::zeros_sized(Sizes::any([&[examples], input].concat()));
    let output = shape_error::attempt(|| evaluating(layer, |layer| layer.run(&batch)))
        .map_err(Error::model_failed)
        .flatten();
    let explain =
        |error| Error::model_failed(format!("{error} (given {examples} examples of {input:?} as a trial)"));
    match output.map_err(explain)?.node().shape().split_first() {
        Some((&first, sizes)) if first == examples => check_example(sizes).map(|()| sizes.to_vec()),
        _ => Err(Error::model_failed(format!(
            "for examples of {input:?}, it does not keep the batch as its first axis"
        ))),
    }
}

#[diagnostic::do_not_recommend]
impl Module for Network {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (position, (_, layer)) in self.layers.iter().enumerate() {
            visitor.child(position, &**layer);
        }
    }
}

impl<S: Shape, T: Element> Forward<Tensor<S, T>> for Network {
    type Output = DynTensor;

    /// # Panics
    /// Where [`try_forward`](Network::try_forward) fails.
    #[track_caller]
    fn forward(&self, input: &Tensor<S, T>) -> DynTensor {
        match self.try_forward(input) {
            Ok(output) => output,
            Err(error) => Tensor::checked(raw::fail("forward", error)),
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Network {}", self.config)
    }
}
