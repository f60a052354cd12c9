//! Encoders that score classes.

use super::{Encoder, Family, TextBatch};
use crate::Visitor;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, Classes, HiddenSize, Seq};
use crate::models::fields::Fields;
use crate::models::loading::{classes, load_with_head};
use crate::network::Config;
use crate::prelude::*;

/// BERT's two kinds of head have one name and one shape, so only the config tells them apart.
fn refuse_head(config: &Config, class: &str, instead: &str) -> Result<()> {
    match config.or("architectures", Vec::<String>::new())?.iter().find(|name| name.ends_with(class)) {
        Some(name) => Err(config.error(format_args!("it is a `{name}`; load it as a `{instead}`"))),
        None => Ok(()),
    }
}

/// Gives each text a score for each class. A reranker has one class, and takes pairs of a query and a passage.
#[derive(Clone, Debug)]
pub struct Classifier {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    hidden: Dense<HiddenSize, HiddenSize>,
    scores: Dense<HiddenSize, Classes>,
}

#[diagnostic::do_not_recommend]
impl Module for Classifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let Family { prefix, head, .. } = self.encoder.family;
        visitor.child(prefix, &self.encoder);
        visitor.child(head[0], &self.hidden);
        visitor.child(head[1], &self.scores);
    }
}

impl Classifier {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, "ForTokenClassification", "TokenClassifier")?;
        let encoder = Encoder::new(config, rng)?;
        let hidden = Dense::new_sized(encoder.width, encoder.width, rng);
        Ok(Self { scores: Dense::new_sized(encoder.width, classes(config)?, rng), hidden, encoder })
    }

    /// The model in `files`. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`Encoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        load_with_head(files, precision, Self::new, &family.head, |name| {
            family.within_model(name, &family.head)
        })
    }

    /// The most tokens that a text may have.
    pub fn context(&self) -> usize {
        self.encoder.context
    }
}

impl Forward<TextBatch> for Classifier {
    type Output = Tensor<shape![Batch, Classes]>;

    #[track_caller]
    fn forward(&self, texts: &TextBatch) -> Self::Output {
        let x = self.hidden.forward(&self.encoder.forward(texts).at::<1>(0));
        self.scores.forward(&if self.encoder.family.has_relu_head { x.relu() } else { x.tanh() })
    }
}

/// Gives each token a score for each label, as for finding names.
#[derive(Clone, Debug)]
pub struct TokenClassifier {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    scores: Dense<HiddenSize, Classes>,
}

const TOKEN_HEAD: [&str; 1] = ["classifier"];

#[diagnostic::do_not_recommend]
impl Module for TokenClassifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.encoder.family.prefix, &self.encoder);
        visitor.child(TOKEN_HEAD[0], &self.scores);
    }
}

impl TokenClassifier {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, "ForSequenceClassification", "Classifier")?;
        let encoder = Encoder::new(config, rng)?;
        Ok(Self { scores: Dense::new_sized(encoder.width, classes(config)?, rng), encoder })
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
        self.scores.forward(&self.encoder.forward(texts))
    }
}
