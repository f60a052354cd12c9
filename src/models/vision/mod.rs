//! The features and the classes of images: ViT, DINOv2, and ResNets of any depth.

mod dinov2;
mod vit;

use vit::Vit;

use super::ModelFiles;
use super::dims::{Batch, Classes, Height, HiddenSize, Seq, Width};
use super::fields::Fields;
use super::loading::{classes, head_layer, load, load_with_head};
use super::resnet::Stages;
use super::settings::architectures;
use crate::TensorOf;
use crate::Visitor;
use crate::io::Config;
use crate::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Family {
    Vit,
    Dinov2,
    ResNet,
    /// timm's ResNets.
    Timm,
}

impl Family {
    fn of(config: &Config) -> Result<Self> {
        if config.get("architecture").is_ok() {
            return Ok(Self::Timm);
        }
        config.row("model_type", &[("vit", Self::Vit), ("dinov2", Self::Dinov2), ("resnet", Self::ResNet)])
    }

    /// `config` as its library reads it.
    fn settings(self, config: &Config) -> Result<Config> {
        match self {
            Self::Vit => architectures::VIT.apply(config),
            Self::Dinov2 => architectures::DINOV2.apply(config),
            Self::ResNet => architectures::RESNET.apply(config),
            Self::Timm => architectures::timm(config),
        }
    }

    /// The paths of a classifier's encoder and of its head.
    fn paths(self) -> (Option<&'static str>, &'static str) {
        match self {
            Self::Vit => (Some("vit"), "classifier"),
            Self::Dinov2 => (Some("dinov2"), "classifier"),
            Self::ResNet => (Some("resnet"), "classifier.1"),
            Self::Timm => (None, "fc"),
        }
    }

    /// The path in the encoder of a file's tensor, if it is one of the encoder's weights. A model without a head is saved
    /// without the encoder's path, and a ViT then has a pooler.
    fn within_encoder(self, name: &str) -> Option<String> {
        let (prefix, head) = self.paths();
        let within = prefix.and_then(|prefix| name.strip_prefix(prefix)?.strip_prefix('.')).unwrap_or(name);
        if name.starts_with(head) || within.starts_with("pooler.") {
            return None;
        }
        Some(if self == Self::Dinov2 { vit::stored_attention_name(within) } else { vit::stored_name(within) })
    }

    /// The same in a classifier.
    fn within_classifier(self, name: &str) -> Option<String> {
        match self.paths() {
            (Some(prefix), head) if !name.starts_with(head) => {
                Some(format!("{prefix}.{}", self.within_encoder(name)?))
            }
            _ => Some(name.to_owned()),
        }
    }
}

#[derive(Clone, Debug)]
enum Body {
    Vit(Box<Vit>),
    ResNet(Box<Stages>),
}

/// An image model without a head, which gives each image one vector: the hidden state of the class token, or the mean of a
/// ResNet's last features. It is transformers' `vit`, `dinov2` or `resnet`, or one of timm's plain ResNets.
#[derive(Clone, Debug)]
pub struct ImageEncoder {
    family: Family,
    body: Body,
    hidden_size: Size<HiddenSize>,
}

#[diagnostic::do_not_recommend]
impl Module for ImageEncoder {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match &self.body {
            Body::Vit(vit) => vit.visit(visitor),
            Body::ResNet(stages) => stages.visit(visitor),
        }
    }
}

impl ImageEncoder {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let family = Family::of(config)?;
        let config = &family.settings(config)?;
        let (body, hidden_size) = match family {
            Family::Vit | Family::Dinov2 => {
                let (vit, width) = Vit::new(config, family == Family::Dinov2, rng)?;
                (Body::Vit(vit.into()), width)
            }
            Family::ResNet | Family::Timm => {
                let (stages, width) = Stages::new(config, rng)?;
                (Body::ResNet(stages.into()), width)
            }
        };
        Ok(Self { family, body, hidden_size })
    }

    /// The model in `files`, without whatever head they have, in evaluation mode.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        load(files, precision, Self::new, |file| file.renamed(|name| family.within_encoder(name)))
    }

    /// A transformer's hidden states after its final norm: those of the class token, and then of the patches, row by row.
    /// A ResNet has no tokens, and gives `None`.
    ///
    /// # Panics
    /// As its `forward`.
    #[track_caller]
    pub fn hidden_states(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Option<Tensor<shape![Batch, Seq, HiddenSize]>> {
        let Body::Vit(vit) = &self.body else { return None };
        Some(vit.hidden_states(images.tensor()))
    }
}

/// # Panics
/// If the images are not of the size that a ViT was made for, or are smaller than one of DINOv2's patches.
impl<X: TensorOf<shape![Batch, 3, Height, Width]>> Forward<X> for ImageEncoder {
    type Output = Tensor<shape![Batch, HiddenSize]>;

    #[track_caller]
    fn forward(&self, images: &X) -> Self::Output {
        match &self.body {
            Body::Vit(vit) => vit.forward(images.tensor()),
            Body::ResNet(stages) => stages.forward(images.tensor()),
        }
    }
}

/// Gives each image a logit for each class. Its parameters have the names of the files'.
#[derive(Clone, Debug)]
pub struct ImageClassifier {
    /// Freeze it to train the head alone.
    pub encoder: ImageEncoder,
    head: Dense<HiddenSize, Classes>,
}

#[diagnostic::do_not_recommend]
impl Module for ImageClassifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let (prefix, head) = self.encoder.family.paths();
        match prefix {
            Some(path) => visitor.child(path, &self.encoder),
            None => self.encoder.visit(visitor),
        }
        visitor.child(head, &self.head);
    }
}

impl ImageClassifier {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// As for [`ImageEncoder::new`].
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let encoder = ImageEncoder::new(config, rng)?;
        let features = encoder.hidden_size.get() * if encoder.family == Family::Dinov2 { 2 } else { 1 };
        let classes = classes(&encoder.family.settings(config)?)?;
        Ok(Self { head: head_layer(HiddenSize::size(features), classes, rng), encoder })
    }

    /// The model in `files`, in evaluation mode. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`ImageEncoder::load`].
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let family = Family::of(files.config())?;
        let (_, head) = family.paths();
        load_with_head(files, precision, Self::new, &[head], |name| family.within_classifier(name))
    }

    /// What the head is given: the encoder's vector, and for DINOv2 the mean of the patches after it.
    ///
    /// # Panics
    /// As the `forward` of an [`ImageEncoder`].
    #[track_caller]
    pub fn features(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Tensor<shape![Batch, HiddenSize]> {
        match &self.encoder.body {
            Body::Vit(vit) if self.encoder.family == Family::Dinov2 => {
                let states = vit.hidden_states(images.tensor());
                let patches =
                    states.narrow_sized::<1, _>(1, Seq::size(states.size::<1>().get().saturating_sub(1)));
                Tensor::cat_all::<1, HiddenSize>(&[states.at::<1>(0), patches.mean::<1>()])
            }
            _ => self.encoder.forward(images),
        }
    }

    /// Its encoder's [`hidden_states`](ImageEncoder::hidden_states).
    ///
    /// # Panics
    /// As [`features`](Self::features).
    #[track_caller]
    pub fn hidden_states(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Option<Tensor<shape![Batch, Seq, HiddenSize]>> {
        self.encoder.hidden_states(images)
    }
}

impl<X: TensorOf<shape![Batch, 3, Height, Width]>> Forward<X> for ImageClassifier {
    type Output = Tensor<shape![Batch, Classes]>;

    #[track_caller]
    fn forward(&self, images: &X) -> Self::Output {
        self.head.forward(&self.features(images))
    }
}
