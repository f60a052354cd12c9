//! All that tells one decoder from another.

use super::{Experts, Families, KeySource, Layer, Rope, rope};
use crate::error::{Error, Result};
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::transformer::dropout_rate;

/// The sizes and the options of a [`CausalLm`](super::CausalLm). Read one from a config, and change what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Architecture {
    /// The tokens that it knows.
    pub vocab_size: usize,
    /// The features between layers.
    pub hidden_size: usize,
    /// The features within an MLP.
    pub intermediate_size: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and the values.
    pub kv_heads: usize,
    /// The features of a head.
    pub head_dim: usize,
    /// The most tokens of a sequence.
    pub context: usize,
    /// What may differ from layer to layer.
    pub layers: Vec<Layer>,
    /// What a norm adds to a mean square.
    pub norm_eps: f64,
    /// Whether the head's weights are the embedding's.
    pub tied_head: bool,
    /// Whether queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether attention's output has one.
    pub out_bias: bool,
    /// Whether an MLP's layers have.
    pub mlp_bias: bool,
    /// Whether `qkv_proj` and `gate_up_proj` stand for the layers that they name, as in Phi-3.
    pub fused_projections: bool,
    /// Whether each head's queries and keys have a norm, as in Qwen3.
    pub head_norms: bool,
    /// Whether each head's values have a norm without weights, as in Gemma 4.
    pub value_norms: bool,
    /// Whether `q_proj` also gives a gate for attention's result, as in Qwen3.5.
    pub attention_gate: bool,
    /// Whether each head has a sink, as in gpt-oss.
    pub attention_sinks: bool,
    /// Whether attention and the MLP have a norm after them too, as in Gemma.
    pub sandwich_norms: bool,
    /// Whether norms scale by 1 plus their weights, as in Gemma.
    pub zero_centered_norms: bool,
    /// Whether an MLP's gate goes through the tanh GELU, and not SiLU.
    pub gelu_gate: bool,
    /// In place of the experts' plain SwiGLU, as in gpt-oss.
    pub expert_clamp: Option<ClampedSwiGlu>,
    /// The path of a router, beside its `experts`.
    pub router_name: &'static str,
    /// An embedding of each token for each layer, as in Gemma 4.
    pub layer_inputs: Option<LayerInputs>,
    /// Whether each layer's result is multiplied by a stored number, as in Gemma 4.
    pub layer_scalars: bool,
    /// Multiplies the embeddings.
    pub embedding_scale: Option<f64>,
    /// Multiplies attention's scores, in place of `1 / sqrt(head_dim)`.
    pub attention_scale: Option<f64>,
    /// A soft cap on those scores.
    pub attention_cap: Option<f64>,
    /// A soft cap on the logits.
    pub logit_cap: Option<f64>,
    /// The share of attention's weights that training drops.
    pub attention_dropout: f64,
    /// The share that training drops of what attention and the MLP add to the residual, as in Phi-3.
    pub residual_dropout: f64,
}

/// What [`CausalLm::new`](super::CausalLm::new) takes: a [`Config`] or an [`Architecture`].
pub trait ToArchitecture {
    /// The architecture that it describes.
    ///
    /// # Errors
    /// As for [`Families::architecture`].
    fn to_architecture(&self) -> Result<Architecture>;
}

impl ToArchitecture for Architecture {
    fn to_architecture(&self) -> Result<Architecture> {
        Ok(self.clone())
    }
}

impl ToArchitecture for Config {
    fn to_architecture(&self) -> Result<Architecture> {
        Families::new().architecture(self)
    }
}

/// A generic argument is not dereferenced, so these stand in for that.
macro_rules! through_pointers {
    ($($pointer:ty),*) => {$(
        impl<T: ToArchitecture> ToArchitecture for $pointer {
            fn to_architecture(&self) -> Result<Architecture> {
                T::to_architecture(self)
            }
        }
    )*};
}
through_pointers!(&T, &mut T, Box<T>, std::rc::Rc<T>, std::sync::Arc<T>);

/// The sizes of the embeddings that Gemma 4 has for each layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerInputs {
    /// The tokens that have one.
    pub vocab_size: usize,
    /// The features for each layer.
    pub size: usize,
}

/// The numbers of [`MixtureOfExperts::clamped`](crate::nn::MixtureOfExperts::clamped).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiGlu {
    /// Multiplies the gate within its sigmoid.
    pub alpha: f64,
    /// The bound on the gate and on the up projection.
    pub limit: f64,
}

impl Architecture {
    /// Llama's architecture in the sizes of a `config.json` of any `model_type`, with its rope and its biases.
    ///
    /// # Errors
    /// If a size is missing or out of range, or the activation or the rope is not implemented.
    pub fn from_config(config: &Config) -> Result<Self> {
        config.only("hidden_act", &["silu".into(), "swish".into()])?;
        Self::read(config, &rope::parameters(config)?)
    }

    /// With the rope that the table `rope` describes.
    pub(super) fn read(config: &Config, rope: &Config) -> Result<Self> {
        let size = |field, default, max| config.number(field, default, 1..=max);
        let vocab_size = size("vocab_size", None, limits::OUTPUTS)?;
        let hidden_size = size("hidden_size", None, limits::HIDDEN_SIZE)?;
        let intermediate_size = size("intermediate_size", None, limits::INTERMEDIATE_SIZE)?;
        let heads = size("num_attention_heads", None, limits::HEADS)?;
        let kv_heads = size("num_key_value_heads", Some(heads), limits::HEADS)?;
        let head_dim = size("head_dim", Some(hidden_size / heads), limits::HEAD_DIM)?;
        let context = size("max_position_embeddings", None, limits::CONTEXT)?;
        let layers = config.layers("num_hidden_layers")?;
        config.only("rope_interleaved", &[false.into()])?;
        let rope = Rope::read(config, rope, head_dim, context)?;
        let attention_bias = config.or("attention_bias", false)?;
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size,
            heads,
            kv_heads,
            head_dim,
            context: rope.context(context).min(limits::CONTEXT),
            layers: vec![Layer { rope: Some(rope), ..Layer::default() }; layers],
            norm_eps: config.eps("rms_norm_eps", 1e-6)?,
            tied_head: config.or("tie_word_embeddings", false)?,
            qkv_bias: attention_bias,
            out_bias: attention_bias,
            mlp_bias: config.or("mlp_bias", false)?,
            fused_projections: false,
            head_norms: false,
            value_norms: false,
            attention_gate: false,
            attention_sinks: false,
            sandwich_norms: false,
            zero_centered_norms: false,
            gelu_gate: false,
            expert_clamp: None,
            router_name: "gate",
            layer_inputs: None,
            layer_scalars: false,
            embedding_scale: None,
            attention_scale: None,
            attention_cap: None,
            logit_cap: None,
            attention_dropout: dropout_rate(config, "attention_dropout", 0.0)?,
            residual_dropout: 0.0,
        })
    }

    /// The features of a head of `layer`.
    pub fn head_dim_of(&self, layer: &Layer) -> usize {
        layer.head_dim.unwrap_or(self.head_dim)
    }

    /// The heads of the keys and the values of `layer`.
    pub fn kv_heads_of(&self, layer: &Layer) -> usize {
        layer.kv_heads.unwrap_or(self.kv_heads)
    }

    /// Refuses what would otherwise fail only when the model runs.
    pub(super) fn check(&self) -> Result<()> {
        self.check_layer(&Layer::default(), &[])?;
        for (at, layer) in self.layers.iter().enumerate() {
            self.check_layer(layer, &self.layers[..at])?;
        }
        for rate in [self.attention_dropout, self.residual_dropout] {
            Error::check_setting("a rate of dropout", rate, (0.0..=1.0).contains(&rate), "from 0 to 1")?;
        }
        let limit = self.expert_clamp.map(|clamp| clamp.limit);
        let numbers = [self.embedding_scale, self.attention_scale, self.attention_cap, self.logit_cap, limit];
        for number in numbers.into_iter().flatten() {
            Error::check_setting("a scale or a cap", number, number > 0.0 && number.is_finite(), "above 0")?;
        }
        let has_features = self.layer_inputs.is_none_or(|inputs| inputs.size > 0);
        Error::check_setting("the size of a layer's input", 0.0, has_features, "at least 1")
    }

    fn check_layer(&self, layer: &Layer, earlier: &[Layer]) -> Result<()> {
        let (heads, kv_heads, head_dim) = (self.heads, self.kv_heads_of(layer), self.head_dim_of(layer));
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            return Err(Error::unsupported(format_args!(
                "{heads} query heads do not split among {kv_heads} key heads"
            )));
        }
        let turned = layer.rope.as_ref().map_or(0, Rope::rotary_dim);
        Error::check_setting("a rope's width", turned as f64, turned <= head_dim, "at most a head's")?;
        Error::check_setting("a rope's width", turned as f64, turned.is_multiple_of(2), "even")?;
        Error::check_setting("a window", 0.0, layer.window != Some(0), "at least 1")?;
        if let Some(Experts { count, chosen, .. }) = layer.experts {
            let is_valid = (1..=count).contains(&chosen);
            Error::check_setting(
                "the chosen experts",
                chosen as f64,
                is_valid,
                "at least 1 and at most all",
            )?;
        }
        if let Some(delta) = &layer.delta {
            delta.check()?;
        }
        if self.fused_projections && (self.attention_gate || layer.keys != KeySource::Own) {
            return Err(Error::unsupported("a fused projection has queries, keys and values, and no gate"));
        }
        if let KeySource::Layer(source) = layer.keys {
            let sizes = |it: &Layer| (it.delta, it.window, self.kv_heads_of(it), self.head_dim_of(it));
            let has_keys = |it: &&Layer| it.delta.is_none() && !matches!(it.keys, KeySource::Layer(_));
            if earlier.get(source).filter(has_keys).map(sizes) != Some(sizes(layer)) {
                return Err(Error::unsupported(format_args!(
                    "layer {} shares the keys of layer {source}, which must come before it, and have keys of its own and the same heads and window",
                    earlier.len()
                )));
            }
        }
        Ok(())
    }
}
