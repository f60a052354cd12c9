//! How the families of encoders differ, which is mostly in names.

use std::ops::Range;

use crate::error::Result;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::settings::{Keys, architectures};
use crate::models::transformer::{AttentionNames, Names};
use crate::network::Config;

#[derive(Debug)]
pub(super) struct Family {
    pub keys: Keys,
    /// The path of the encoder in a model with a head.
    pub prefix: &'static str,
    pub blocks: &'static str,
    pub names: Names,
    /// The fields of the width, the heads and the MLP's features.
    pub sizes: [&'static str; 3],
    pub layers: &'static str,
    pub activation: &'static str,
    pub has_types: bool,
    pub counts_from_padding: bool,
    /// The paths of a classifier's two layers.
    pub head: [&'static str; 2],
    /// Whether ReLU comes between those, and not tanh.
    pub has_relu_head: bool,
}

const BERT: Family = Family {
    keys: architectures::BERT,
    prefix: "bert",
    blocks: "encoder.layer",
    names: Names {
        attention: AttentionNames {
            query_key_value: ["attention.self.query", "attention.self.key", "attention.self.value"],
            out: "attention.output.dense",
            norm: "attention.output.LayerNorm",
        },
        cross_attention: None,
        gate: None,
        up: "intermediate.dense",
        down: "output.dense",
        mlp_norm: "output.LayerNorm",
    },
    sizes: ["hidden_size", "num_attention_heads", "intermediate_size"],
    layers: "num_hidden_layers",
    activation: "hidden_act",
    has_types: true,
    counts_from_padding: false,
    head: ["bert.pooler.dense", "classifier"],
    has_relu_head: false,
};

const XLM_ROBERTA: Family = Family {
    prefix: "roberta",
    counts_from_padding: true,
    head: ["classifier.dense", "classifier.out_proj"],
    ..BERT
};

const ROBERTA: Family = Family { keys: architectures::ROBERTA, ..XLM_ROBERTA };

const DISTILBERT: Family = Family {
    keys: architectures::DISTILBERT,
    prefix: "distilbert",
    blocks: "transformer.layer",
    names: Names {
        attention: AttentionNames {
            query_key_value: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
            out: "attention.out_lin",
            norm: "sa_layer_norm",
        },
        up: "ffn.lin1",
        down: "ffn.lin2",
        mlp_norm: "output_layer_norm",
        ..BERT.names
    },
    sizes: ["dim", "n_heads", "hidden_dim"],
    layers: "n_layers",
    activation: "activation",
    has_types: false,
    counts_from_padding: false,
    head: ["pre_classifier", "classifier"],
    has_relu_head: true,
};

const FAMILIES: [(&str, &Family); 4] =
    [("bert", &BERT), ("distilbert", &DISTILBERT), ("roberta", &ROBERTA), ("xlm-roberta", &XLM_ROBERTA)];

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        config.row("model_type", &FAMILIES)
    }

    /// The rows of the table of positions that texts use. RoBERTa leaves the first ones unused.
    pub fn positions(&self, config: &Config) -> Result<Range<usize>> {
        let end = config.number("max_position_embeddings", None, 1..=limits::OUTPUTS)?;
        if !self.counts_from_padding {
            return Ok(0..end);
        }
        Ok(config.number("pad_token_id", Some(1), 0..=end - 1)? + 1..end)
    }

    fn unprefixed<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.prefix).and_then(|rest| rest.strip_prefix('.')).unwrap_or(name)
    }

    /// The path in the encoder of a file's tensor, if it is one of the encoder's weights.
    pub fn within_encoder(&self, name: &str) -> Option<String> {
        let name = self.unprefixed(name);
        let is_weight =
            (name.starts_with("embeddings.") || name.starts_with(self.blocks)) && !name.ends_with("_ids");
        // The first BERTs have TensorFlow's names for a norm's weights.
        is_weight.then(|| {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        })
    }

    /// The same in a model with a head, whose layers have the paths `head`.
    pub fn within_model(&self, name: &str, head: &[&str]) -> Option<String> {
        let (layer, role) = self.unprefixed(name).rsplit_once('.')?;
        match head.iter().find(|path| self.unprefixed(path) == layer) {
            Some(path) => Some(format!("{path}.{role}")),
            None => self.within_encoder(name).map(|name| format!("{}.{name}", self.prefix)),
        }
    }
}
