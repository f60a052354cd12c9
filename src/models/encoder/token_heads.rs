//! Encoders that score each token.

use super::family::Kind;
use super::heads::{FOR_QUESTIONS, FOR_TEXTS, FOR_TOKENS, HiddenLayer, refuse_head};
use super::{Encoder, Family, TextBatch};
use crate::Visitor;
use crate::io::Config;
use crate::models::ModelFiles;
use crate::models::dims::{Batch, Classes, HiddenSize, Seq};
use crate::models::loading::{classes, head_layer, load_with_head};
use crate::models::transformer::{States, dropout_seeds, evaluating};
use crate::prelude::*;

/// Its paths are those within the whole model.
#[derive(Clone, Debug)]
struct TokenHead {
    hidden: Option<HiddenLayer>,
    dropout: Dropout,
    output: Dense<HiddenSize, Classes>,
    output_path: &'static str,
}

#[diagnostic::do_not_recommend]
impl Module for TokenHead {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.hidden.visit(visitor);
        visitor.child(self.output_path, &self.output);
        visitor.child("dropout", &self.dropout);
    }
}

impl TokenHead {
    fn has_hidden_layer(family: &Family) -> bool {
        family.kind == Kind::ModernBert
    }

    fn new(
        config: &Config,
        encoder: &Encoder,
        output_path: &'static str,
        rate: f64,
        rng: &mut Rng,
    ) -> Result<Self> {
        let has_hidden_layer = Self::has_hidden_layer(encoder.family);
        Ok(Self {
            dropout: Dropout::new(rate, &mut dropout_seeds(rng)),
            hidden: has_hidden_layer.then(|| HiddenLayer::new(config, encoder, rng)).transpose()?,
            output: head_layer(encoder.hidden_size, classes(config)?, rng),
            output_path,
        })
    }

    /// The model that `new` builds around such a head, with the weights of `files`.
    fn load_model<M: Module>(
        files: &ModelFiles,
        precision: Precision,
        output_path: &'static str,
        new: fn(&Config, &mut Rng) -> Result<M>,
    ) -> Result<M> {
        let family = Family::of(files.config())?;
        let mut head = if Self::has_hidden_layer(family) { HiddenLayer::paths(family) } else { Vec::new() };
        head.push(output_path);
        load_with_head(files, precision, new, &head, |name| family.within_model(name, &head))
    }

    #[track_caller]
    fn forward(&self, mut states: States) -> Tensor<shape![Batch, Seq, Classes]> {
        if let Some(hidden) = &self.hidden {
            states = hidden.forward(states);
        }
        self.output.forward(&self.dropout.forward(&states))
    }
}

/// Gives each token a logit for each label, as for finding names.
#[derive(Clone, Debug)]
pub struct TokenClassifier {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    head: TokenHead,
}

#[diagnostic::do_not_recommend]
impl Module for TokenClassifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.encoder.family.prefix, &self.encoder);
        self.head.visit(visitor);
    }
}

impl TokenClassifier {
    const OUTPUT: &str = "classifier";

    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// As for [`Encoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, FOR_TEXTS)?;
        let encoder = Encoder::new(config, rng)?;
        let config = &encoder.family.keys.apply(config)?;
        let rate = encoder.family.token_head_dropout(config)?;
        Ok(evaluating(Self { head: TokenHead::new(config, &encoder, Self::OUTPUT, rate, rng)?, encoder }))
    }

    /// The model in `files`. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`Encoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        refuse_head(files.config(), FOR_QUESTIONS)?;
        TokenHead::load_model(files, precision, Self::OUTPUT, Self::new)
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
        self.head.forward(self.encoder.forward(texts))
    }
}

/// Finds the part of a passage that answers a question. Its `forward` takes pairs of the two, and gives each token a logit
/// for starting the answer and one for ending it. With the feature `tokenizers`, `answer` gives the text.
#[derive(Clone, Debug)]
pub struct QuestionAnswerer {
    /// Freeze it to train the head alone.
    pub encoder: Encoder,
    head: TokenHead,
}

#[diagnostic::do_not_recommend]
impl Module for QuestionAnswerer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.encoder.family.prefix, &self.encoder);
        self.head.visit(visitor);
    }
}

impl QuestionAnswerer {
    /// The model of a `config.json`, with random weights, in evaluation mode.
    ///
    /// # Errors
    /// As for [`Encoder::new`], or if it has other than two labels.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        refuse_head(config, FOR_TEXTS)?;
        refuse_head(config, FOR_TOKENS)?;
        let labels = classes(config)?.get();
        if labels != 2 {
            return Err(
                config.error(format_args!("it has {labels} labels, but an answer has a start and an end"))
            );
        }
        let encoder = Encoder::new(config, rng)?;
        let (path, rate) = encoder.family.answer_head(config)?;
        Ok(evaluating(Self { head: TokenHead::new(config, &encoder, path, rate, rng)?, encoder }))
    }

    /// The model in `files`. After [`with_new_labels(&["start", "end"])`](ModelFiles::with_new_labels), its head is a new one.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let (path, _) = Family::of(files.config())?.answer_head(files.config())?;
        TokenHead::load_model(files, precision, path, Self::new)
    }

    /// The most tokens that a question and a passage may have together.
    pub fn context(&self) -> usize {
        self.encoder.context
    }
}

/// The logits of the start, and those of the end. What it gives for the padding means nothing.
impl Forward<TextBatch> for QuestionAnswerer {
    type Output = (Tensor<shape![Batch, Seq]>, Tensor<shape![Batch, Seq]>);

    #[track_caller]
    fn forward(&self, pairs: &TextBatch) -> Self::Output {
        let logits = self.head.forward(self.encoder.forward(pairs));
        (logits.at::<2>(0), logits.at::<2>(1))
    }
}
