//! Encoders that score classes.

use super::family::Kind;
use super::{Encoder, Family, TextBatch};
use crate::Visitor;
use crate::io::Config;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, Classes, HiddenSize, Seq};
use crate::models::fields::Fields;
use crate::models::loading::{classes, head_layer, load_with_head};
use crate::models::settings::sentence::{self, SentenceFiles};
use crate::models::transformer::{dropout_seeds, evaluating};
use crate::prelude::*;

/// BERT's two kinds of head have one name and one shape, so only the config tells them apart.
fn refuse_head(config: &Config, class: &str, instead: &str) -> Result<()> {
    match config.or("architectures", Vec::<String>::new())?.iter().find(|name| name.ends_with(class)) {
        Some(name) => Err(config.error(format_args!("it is a `{name}`; load it as a `{instead}`"))),
        None => Ok(()),
    }
}

/// What sentence-transformers' `CrossEncoder` applies to the logits.
#[derive(Clone, Copy, Debug)]
enum Activation {
    Identity,
    Sigmoid,
    Tanh,
}

impl Activation {
    /// The class of PyTorch that `key` names, if it is there.
    fn named(config: &Config, key: &str) -> Result<Option<Self>> {
        let Some(name) = config.optional::<String>(key)? else { return Ok(None) };
        match name.strip_prefix("torch.").and_then(|rest| rest.rsplit('.').next()) {
            Some("Identity") => Ok(Some(Self::Identity)),
            Some("Sigmoid") => Ok(Some(Self::Sigmoid)),
            Some("Tanh") => Ok(Some(Self::Tanh)),
            _ => Err(config.not_implemented(key)),
        }
    }

    /// That of a `config.json`.
    fn of(config: &Config) -> Result<Self> {
        let named = match config.get("sentence_transformers") {
            Ok(newer) if newer.get("activation_fn").is_ok() => Self::named(&newer, "activation_fn")?,
            _ => Self::named(config, "sbert_ce_default_activation_function")?,
        };
        Ok(named.unwrap_or(if classes(config)?.get() == 1 { Self::Sigmoid } else { Self::Identity }))
    }
}

/// Gives each text a logit for each class. A reranker has one class, and takes pairs of a query and a passage.
#[derive(Clone, Debug)]
pub struct Classifier {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    hidden: Dense<HiddenSize, HiddenSize>,
    dropout: Dropout,
    output: Dense<HiddenSize, Classes>,
    activation: Activation,
    context: usize,
}

#[diagnostic::do_not_recommend]
impl Module for Classifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let Family { prefix, head, .. } = self.encoder.family;
        visitor.child(prefix, &self.encoder);
        visitor.child(head[0], &self.hidden);
        visitor.child(head[1], &self.output);
        visitor.child("dropout", &self.dropout);
    }
}

impl Classifier {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, "ForTokenClassification", "TokenClassifier")?;
        let encoder = Encoder::new(config, rng)?;
        let dropout = Dropout::new(encoder.family.text_head_dropout(config)?, &mut dropout_seeds(rng));
        let hidden = head_layer(encoder.hidden_size, encoder.hidden_size, rng);
        let output = head_layer(encoder.hidden_size, classes(config)?, rng);
        let activation = Activation::of(config)?;
        Ok(evaluating(Self { activation, context: encoder.context, output, dropout, hidden, encoder }))
    }

    /// The model in `files`. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`Encoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        let cross_encoder = SentenceFiles::find(files)?.filter(SentenceFiles::is_cross_encoder);
        if let Some(settings) = &cross_encoder {
            settings.check_cross_encoder()?;
        }
        let our_name = |name: &str| family.within_model(name, &family.head);
        let mut model = load_with_head(files, precision, Self::new, &family.head, our_name)?;
        if let Some(settings) = &cross_encoder {
            model.activation =
                Activation::named(&settings.model, "activation_fn")?.unwrap_or(model.activation);
            model.context = model.context.min(sentence::max_seq_length(files, Some(settings))?);
        }
        Ok(model)
    }

    /// The most tokens that a text may have, or the fewer to which sentence-transformers truncates for this model.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The scores of sentence-transformers' `CrossEncoder.predict`: the logits of `forward`, through the activation that
    /// the files name. If they name none, a single class goes through the sigmoid.
    #[track_caller]
    pub fn predict(&self, texts: &TextBatch) -> Tensor<shape![Batch, Classes]> {
        let logits = self.forward(texts);
        match self.activation {
            Activation::Identity => logits,
            Activation::Sigmoid => logits.sigmoid(),
            Activation::Tanh => logits.tanh(),
        }
    }
}

impl Forward<TextBatch> for Classifier {
    type Output = Tensor<shape![Batch, Classes]>;

    #[track_caller]
    fn forward(&self, texts: &TextBatch) -> Self::Output {
        let kind = self.encoder.family.kind;
        let mut x = self.encoder.forward(texts).at::<1>(0);
        if kind == Kind::Roberta {
            x = self.dropout.forward(&x);
        }
        x = self.hidden.forward(&x);
        x = if kind == Kind::DistilBert { x.relu() } else { x.tanh() };
        self.output.forward(&self.dropout.forward(&x))
    }
}

/// Gives each token a logit for each label, as for finding names.
#[derive(Clone, Debug)]
pub struct TokenClassifier {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    dropout: Dropout,
    output: Dense<HiddenSize, Classes>,
}

const TOKEN_HEAD: [&str; 1] = ["classifier"];

#[diagnostic::do_not_recommend]
impl Module for TokenClassifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.encoder.family.prefix, &self.encoder);
        visitor.child(TOKEN_HEAD[0], &self.output);
        visitor.child("dropout", &self.dropout);
    }
}

impl TokenClassifier {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, "ForSequenceClassification", "Classifier")?;
        let encoder = Encoder::new(config, rng)?;
        let dropout = Dropout::new(encoder.family.token_head_dropout(config)?, &mut dropout_seeds(rng));
        let output = head_layer(encoder.hidden_size, classes(config)?, rng);
        Ok(evaluating(Self { encoder, dropout, output }))
    }

    /// The model in `files`. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`Encoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        load_with_head(files, precision, Self::new, &TOKEN_HEAD, |name| {
            family.within_model(name, &TOKEN_HEAD)
        })
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        self.encoder.context
    }
}

impl Forward<TextBatch> for TokenClassifier {
    type Output = Tensor<shape![Batch, Seq, Classes]>;

    #[track_caller]
    fn forward(&self, texts: &TextBatch) -> Self::Output {
        self.output.forward(&self.dropout.forward(&self.encoder.forward(texts)))
    }
}
