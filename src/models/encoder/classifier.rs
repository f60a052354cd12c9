//! An encoder that scores the classes of whole texts.

use super::family::Kind;
use super::heads::{FOR_QUESTIONS, FOR_TOKENS, HiddenLayer, refuse_head};
use super::{Encoder, Family, TextBatch};
use crate::Visitor;
use crate::io::Config;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, Classes, HiddenSize};
use crate::models::fields::Fields;
use crate::models::loading::{classes, head_layer, load_with_head};
use crate::models::settings::sentence::{self, SentenceFiles};
use crate::models::transformer::{dropout_seeds, evaluating};
use crate::prelude::*;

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
    /// Whether the head is given the mean of the tokens' features, and not those of the first.
    takes_mean: bool,
    hidden: HiddenLayer,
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
        self.hidden.visit(visitor);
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
        refuse_head(config, FOR_TOKENS)?;
        let encoder = Encoder::new(config, rng)?;
        let family = encoder.family;
        let config = &family.keys.apply(config)?;
        Ok(evaluating(Self {
            takes_mean: family.kind == Kind::ModernBert
                && config.or("classifier_pooling", String::new())? == "mean",
            dropout: Dropout::new(family.text_head_dropout(config)?, &mut dropout_seeds(rng)),
            hidden: HiddenLayer::new(config, &encoder, rng)?,
            output: head_layer(encoder.hidden_size, classes(config)?, rng),
            activation: Activation::of(config)?,
            context: encoder.context,
            encoder,
        }))
    }

    /// The model in `files`. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`Encoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        refuse_head(files.config(), FOR_QUESTIONS)?;
        let cross_encoder = SentenceFiles::find(files)?.filter(SentenceFiles::is_cross_encoder);
        if let Some(settings) = &cross_encoder {
            settings.check_cross_encoder()?;
        }
        let head = [HiddenLayer::paths(family), vec![family.head[1]]].concat();
        let mut model =
            load_with_head(files, precision, Self::new, &head, |name| family.within_model(name, &head))?;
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
        let states = self.encoder.forward(texts);
        let mut x = if self.takes_mean {
            let (sum, count) = texts.sums(&states);
            sum / count
        } else {
            states.at::<1>(0)
        };
        if self.encoder.family.kind == Kind::Roberta {
            x = self.dropout.forward(&x);
        }
        self.output.forward(&self.dropout.forward(&self.hidden.forward(x)))
    }
}
