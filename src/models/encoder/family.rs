//! How the families of encoders differ, which is mostly in names.

use std::ops::Range;

use super::modern_bert;
use crate::error::Result;
use crate::io::Config;
use crate::models::fields::Fields;
use crate::models::limits;
use crate::models::settings::{Keys, architectures};
use crate::models::transformer::{BlockConfig, BlockFields, Rates, dropout_rate};
use crate::nn::{AttentionNames, BlockNames, MlpNames};

#[derive(Debug)]
pub(super) struct Family {
    pub keys: Keys,
    /// The path of the encoder in a model with a head.
    pub prefix: &'static str,
    /// The paths of the table of tokens and of its norm, within `embeddings`.
    pub embeddings: [&'static str; 2],
    pub blocks: &'static str,
    pub names: BlockNames,
    pub fields: BlockFields<'static>,
    pub layers: &'static str,
    pub has_types: bool,
    pub counts_from_padding: bool,
    pub has_relative_biases: bool,
    /// The paths of a classifier's two layers.
    pub head: [&'static str; 2],
    pub kind: Kind,
}

/// The class of transformers whose dropout and heads a family has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bert,
    /// A classifier also drops from the input of its head.
    Roberta,
    /// Nothing is dropped from attention's output, and a classifier's head has ReLU in place of tanh.
    DistilBert,
    /// It has blocks of its own, and every head begins with a layer and a norm.
    ModernBert,
}

/// The paths of the parts that only some families have.
pub(super) const RELATIVE_BIASES: &str = "encoder.relative_attention_bias";
pub(super) const HEAD_NORM: &str = "head.norm";

const BERT: Family = Family {
    keys: architectures::BERT,
    prefix: "bert",
    embeddings: ["word_embeddings", "LayerNorm"],
    blocks: "encoder.layer",
    names: BlockNames {
        attn: "attention",
        attn_parts: AttentionNames {
            query: "self.query",
            key: "self.key",
            value: "self.value",
            out: "output.dense",
            ..AttentionNames::DEFAULT
        },
        attn_norm: "attention.output.LayerNorm",
        mlp: "",
        mlp_parts: MlpNames { up: "intermediate.dense", down: "output.dense", ..MlpNames::DEFAULT },
        mlp_norm: "output.LayerNorm",
        lists_norms_first: false,
        ..BlockNames::DEFAULT
    },
    fields: BlockFields::BERT,
    layers: "num_hidden_layers",
    has_types: true,
    counts_from_padding: false,
    has_relative_biases: false,
    head: ["bert.pooler.dense", "classifier"],
    kind: Kind::Bert,
};

const XLM_ROBERTA: Family = Family {
    prefix: "roberta",
    counts_from_padding: true,
    head: ["classifier.dense", "classifier.out_proj"],
    kind: Kind::Roberta,
    ..BERT
};

const ROBERTA: Family = Family { keys: architectures::ROBERTA, ..XLM_ROBERTA };

const DISTILBERT: Family = Family {
    keys: architectures::DISTILBERT,
    prefix: "distilbert",
    blocks: "transformer.layer",
    names: BlockNames {
        attn_parts: AttentionNames {
            query: "q_lin",
            key: "k_lin",
            value: "v_lin",
            out: "out_lin",
            ..AttentionNames::DEFAULT
        },
        attn_norm: "sa_layer_norm",
        mlp: "ffn",
        mlp_parts: MlpNames { up: "lin1", down: "lin2", ..MlpNames::DEFAULT },
        mlp_norm: "output_layer_norm",
        ..BERT.names
    },
    fields: BlockFields {
        hidden_size: "dim",
        heads: "n_heads",
        intermediate_size: "hidden_dim",
        activation: "activation",
    },
    layers: "n_layers",
    has_types: false,
    head: ["pre_classifier", "classifier"],
    kind: Kind::DistilBert,
    ..BERT
};

const MPNET: Family = Family {
    keys: architectures::MPNET,
    prefix: "mpnet",
    names: BlockNames {
        attn: "attention.attn",
        attn_parts: AttentionNames { query: "q", key: "k", value: "v", out: "o", ..AttentionNames::DEFAULT },
        attn_norm: "attention.LayerNorm",
        ..BERT.names
    },
    has_types: false,
    has_relative_biases: true,
    ..XLM_ROBERTA
};

const MODERN_BERT: Family = Family {
    keys: architectures::MODERN_BERT,
    prefix: "model",
    embeddings: ["tok_embeddings", "norm"],
    blocks: "layers",
    names: modern_bert::NAMES,
    fields: modern_bert::FIELDS,
    has_types: false,
    head: ["head.dense", "classifier"],
    kind: Kind::ModernBert,
    ..BERT
};

const FAMILIES: [(&str, &Family); 6] = [
    ("bert", &BERT),
    ("distilbert", &DISTILBERT),
    ("modernbert", &MODERN_BERT),
    ("mpnet", &MPNET),
    ("roberta", &ROBERTA),
    ("xlm-roberta", &XLM_ROBERTA),
];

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

    /// Describes its blocks.
    pub fn block(&self, config: &Config) -> Result<BlockConfig> {
        let mut block = BlockConfig::read(config, self.names, self.fields)?;
        match self.kind {
            Kind::ModernBert => modern_bert::adapt(&mut block, config)?,
            Kind::Bert | Kind::Roberta | Kind::DistilBert => block.dropout = self.dropout(config)?,
        }
        Ok(block)
    }

    /// The dropout of BERT's blocks.
    fn dropout(&self, config: &Config) -> Result<Rates> {
        let is_distilbert = self.kind == Kind::DistilBert;
        let (attention, residual) = if is_distilbert {
            ("attention_dropout", "dropout")
        } else {
            ("attention_probs_dropout_prob", "hidden_dropout_prob")
        };
        Ok(Rates {
            attention: dropout_rate(config, attention, 0.1)?,
            activation: 0.0,
            residual: dropout_rate(config, residual, 0.1)?,
            is_residual_of_mlp_only: is_distilbert,
        })
    }

    /// The rate of dropout on the embeddings.
    pub fn embedding_dropout(&self, config: &Config) -> Result<f64> {
        match self.kind {
            Kind::ModernBert => dropout_rate(config, "embedding_dropout", 0.0),
            Kind::Bert | Kind::Roberta | Kind::DistilBert => Ok(self.dropout(config)?.residual),
        }
    }

    /// The rate of dropout in the head that classifies texts.
    pub fn text_head_dropout(&self, config: &Config) -> Result<f64> {
        match self.kind {
            Kind::DistilBert => dropout_rate(config, "seq_classif_dropout", 0.2),
            Kind::Bert | Kind::Roberta | Kind::ModernBert => self.token_head_dropout(config),
        }
    }

    /// The rate of dropout in the head that classifies tokens.
    pub fn token_head_dropout(&self, config: &Config) -> Result<f64> {
        let residual = self.dropout(config)?.residual;
        match self.kind {
            Kind::DistilBert => Ok(residual),
            Kind::Bert | Kind::Roberta => dropout_rate(config, "classifier_dropout", residual),
            Kind::ModernBert => dropout_rate(config, "classifier_dropout", 0.0),
        }
    }

    /// The path of the last layer of the head that answers questions, and the rate of dropout before it.
    pub fn answer_head(&self, config: &Config) -> Result<(&'static str, f64)> {
        Ok(match self.kind {
            Kind::Bert | Kind::Roberta => ("qa_outputs", 0.0),
            Kind::DistilBert => ("qa_outputs", dropout_rate(config, "qa_dropout", 0.1)?),
            Kind::ModernBert => ("classifier", self.token_head_dropout(config)?),
        })
    }

    fn unprefixed<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.prefix).and_then(|rest| rest.strip_prefix('.')).unwrap_or(name)
    }

    /// The path in the encoder of a file's tensor, if it is one of the encoder's weights.
    pub fn within_encoder(&self, name: &str) -> Option<String> {
        let name = self.unprefixed(name);
        let parts = ["embeddings.", self.blocks, RELATIVE_BIASES, "final_norm."];
        let is_weight = parts.iter().any(|part| name.starts_with(part)) && !name.ends_with("_ids");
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
