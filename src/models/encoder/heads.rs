//! What the heads of encoders share.

use super::family::{HEAD_NORM, Kind};
use super::{Encoder, Family, modern_bert};
use crate::io::Config;
use crate::models::dims::HiddenSize;
use crate::models::fields::Fields;
use crate::models::loading::head_layer;
use crate::models::transformer::activation;
use crate::nn::{Activation, Norm};
use crate::prelude::*;
use crate::{DynTensor, Visitor};

/// How the name of a class of transformers ends, and our type for it.
pub(super) const FOR_TEXTS: [&str; 2] = ["ForSequenceClassification", "Classifier"];
pub(super) const FOR_TOKENS: [&str; 2] = ["ForTokenClassification", "TokenClassifier"];
pub(super) const FOR_QUESTIONS: [&str; 2] = ["ForQuestionAnswering", "QuestionAnswerer"];

/// Different heads may have one name and one shape, so only the config tells them apart.
pub(super) fn refuse_head(config: &Config, [class, instead]: [&str; 2]) -> Result<()> {
    match config.or("architectures", Vec::<String>::new())?.iter().find(|name| name.ends_with(class)) {
        Some(name) => Err(config.error(format_args!("it is a `{name}`; load it as a `{instead}`"))),
        None => Ok(()),
    }
}

/// The layer before a head's last. Its paths are those within the whole model.
#[derive(Clone, Debug)]
pub(super) struct HiddenLayer {
    path: &'static str,
    dense: Dense<HiddenSize, HiddenSize>,
    activation: Activation,
    norm: Norm<HiddenSize>,
}

#[diagnostic::do_not_recommend]
impl Module for HiddenLayer {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.child(self.path, &self.dense);
        visitor.child(HEAD_NORM, &self.norm);
    }
}

impl HiddenLayer {
    pub fn new(config: &Config, encoder: &Encoder, rng: &mut Rng) -> Result<Self> {
        let mut layer = Self {
            path: encoder.family.head[0],
            dense: head_layer(encoder.hidden_size, encoder.hidden_size, rng),
            activation: Activation::Custom(|x| x.tanh()),
            norm: Norm::Identity,
        };
        match encoder.family.kind {
            Kind::Bert | Kind::Roberta => {}
            Kind::DistilBert => layer.activation = Activation::Relu,
            Kind::ModernBert => {
                layer.activation = activation(config, "classifier_activation")?;
                layer.norm = modern_bert::norm(config, encoder.hidden_size)?;
                if !config.or("classifier_bias", false)? {
                    layer.dense = layer.dense.without_bias();
                }
            }
        }
        Ok(layer)
    }

    /// Those of its parts that have parameters.
    pub fn paths(family: &Family) -> Vec<&'static str> {
        if family.kind == Kind::ModernBert { vec![family.head[0], HEAD_NORM] } else { vec![family.head[0]] }
    }

    #[track_caller]
    pub fn forward<S: Shape>(&self, x: Tensor<S>) -> Tensor<S> {
        let x: DynTensor = self.dense.forward(&x.into_dyn());
        self.norm.forward(&self.activation.forward(&x)).fit()
    }
}
