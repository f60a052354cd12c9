//! All that tells one decoder from another.

use super::{Families, Rope, rope};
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
    /// Whether attention and the MLP have a norm after them too, as in Gemma.
    pub sandwich_norms: bool,
    /// Whether norms scale by 1 plus their weights, as in Gemma.
    pub zero_centered_norms: bool,
    /// Whether an MLP's gate goes through the tanh GELU, and not SiLU.
    pub gelu_gate: bool,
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

/// One layer of an [`Architecture`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// `None` for a layer that knows no positions.
    pub rope: Option<Rope>,
    /// A token attends to this many, itself among them.
    pub window: Option<usize>,
    /// In place of the MLP.
    pub experts: Option<Experts>,
}

/// The sizes of a [`MixtureOfExperts`](crate::nn::MixtureOfExperts).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are.
    pub count: usize,
    /// How many each token goes through.
    pub chosen: usize,
    /// The features within each.
    pub intermediate_size: usize,
    /// Whether the chosen ones' probabilities are scaled to a sum of 1.
    pub normalized: bool,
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
            layers: vec![Layer { rope: Some(rope), window: None, experts: None }; layers],
            norm_eps: config.eps("rms_norm_eps", 1e-6)?,
            tied_head: config.or("tie_word_embeddings", false)?,
            qkv_bias: attention_bias,
            out_bias: attention_bias,
            mlp_bias: config.or("mlp_bias", false)?,
            fused_projections: false,
            head_norms: false,
            sandwich_norms: false,
            zero_centered_norms: false,
            gelu_gate: false,
            embedding_scale: None,
            attention_scale: None,
            attention_cap: None,
            logit_cap: None,
            attention_dropout: dropout_rate(config, "attention_dropout", 0.0)?,
            residual_dropout: 0.0,
        })
    }

    /// Refuses what would otherwise fail only when the model runs.
    pub(super) fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        if kv_heads == 0 || !heads.is_multiple_of(kv_heads) {
            return Err(Error::unsupported(format_args!(
                "{heads} query heads do not split among {kv_heads} key heads"
            )));
        }
        for Layer { rope, window, experts } in &self.layers {
            let turned = rope.as_ref().map_or(0, Rope::rotary_dim);
            Error::check_setting("a rope's width", turned as f64, turned <= head_dim, "at most a head's")?;
            Error::check_setting("a rope's width", turned as f64, turned.is_multiple_of(2), "even")?;
            Error::check_setting("a window", 0.0, *window != Some(0), "at least 1")?;
            if let &Some(Experts { count, chosen, .. }) = experts {
                let is_valid = (1..=count).contains(&chosen);
                Error::check_setting(
                    "the chosen experts",
                    chosen as f64,
                    is_valid,
                    "at least 1 and at most all",
                )?;
            }
        }
        for rate in [self.attention_dropout, self.residual_dropout] {
            Error::check_setting("a rate of dropout", rate, (0.0..=1.0).contains(&rate), "from 0 to 1")?;
        }
        let numbers = [self.embedding_scale, self.attention_scale, self.attention_cap, self.logit_cap];
        for number in numbers.into_iter().flatten() {
            Error::check_setting("a scale or a cap", number, number > 0.0 && number.is_finite(), "above 0")?;
        }
        Ok(())
    }
}
