//! Image classifiers: ViT, and ResNets of any depth.

mod vit;

use vit::Vit;

use super::ModelFiles;
use super::dims::{Batch, Classes, Height, HiddenSize, Width};
use super::fields::Fields;
use super::loading::{classes, head_layer, load_with_head};
use super::resnet::Stages;
use super::settings::architectures;
use crate::TensorOf;
use crate::Visitor;
use crate::io::Config;
use crate::prelude::*;

#[derive(Clone, Debug)]
enum Body {
    Vit(Box<Vit>),
    ResNet(Box<Stages>),
}

/// Transformers' `vit` or `resnet`, or one of timm's plain ResNets. Its parameters have the names of the files'.
#[derive(Clone, Debug)]
pub struct ImageClassifier {
    body: Body,
    head: Dense<HiddenSize, Classes>,
    paths: Paths,
}

#[derive(Clone, Copy, Debug)]
struct Paths {
    /// timm's have none.
    body: Option<&'static str>,
    head: &'static str,
}

impl Paths {
    fn of(config: &Config) -> Result<Self> {
        const OF_TRANSFORMERS: [(&str, Paths); 2] = [
            ("vit", Paths { body: Some("vit"), head: "classifier" }),
            ("resnet", Paths { body: Some("resnet"), head: "classifier.1" }),
        ];
        if config.get("architecture").is_ok() {
            return Ok(Self { body: None, head: "fc" });
        }
        config.row("model_type", &OF_TRANSFORMERS)
    }

    /// A model without a head is saved without the body's path, and a ViT then has a pooler.
    fn our_name(self, name: &str) -> Option<String> {
        match self.body.filter(|_| !name.starts_with(self.head)) {
            Some(body) => {
                let within = name.strip_prefix(body).and_then(|rest| rest.strip_prefix('.')).unwrap_or(name);
                (!within.starts_with("pooler.")).then(|| format!("{body}.{}", vit::stored_name(within)))
            }
            None => Some(name.to_owned()),
        }
    }
}

#[diagnostic::do_not_recommend]
impl Module for ImageClassifier {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let body: &dyn Module = match &self.body {
            Body::Vit(vit) => vit,
            Body::ResNet(stages) => stages,
        };
        match self.paths.body {
            Some(path) => visitor.child(path, body),
            None => body.visit(visitor),
        }
        visitor.child(self.paths.head, &self.head);
    }
}

impl ImageClassifier {
    /// The model of a `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented or a number out of range.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        let paths = Paths::of(config)?;
        let config = &match paths.body {
            Some("vit") => architectures::VIT.apply(config)?,
            Some(_) => architectures::RESNET.apply(config)?,
            None => architectures::timm(config)?,
        };
        let (body, width) = match paths.body {
            Some("vit") => Vit::new(config, rng).map(|(vit, width)| (Body::Vit(vit.into()), width))?,
            _ => Stages::new(config, rng).map(|(stages, width)| (Body::ResNet(stages.into()), width))?,
        };
        Ok(Self { body, head: head_layer(width, classes(config)?, rng), paths })
    }

    /// The model in `files`, in evaluation mode. After [`ModelFiles::with_new_labels`], its head is a new one.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles, precision: Precision) -> Result<Self> {
        let paths = Paths::of(files.config())?;
        load_with_head(files, precision, Self::new, &[paths.head], |name| paths.our_name(name))
    }

    /// What the head is given.
    ///
    /// # Panics
    /// If the images are not of the size that a ViT was made for.
    #[track_caller]
    pub fn features(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Tensor<shape![Batch, HiddenSize]> {
        match &self.body {
            Body::Vit(vit) => vit.forward(images.tensor()),
            Body::ResNet(stages) => stages.forward(images.tensor()),
        }
    }
}

impl<X: TensorOf<shape![Batch, 3, Height, Width]>> Forward<X> for ImageClassifier {
    type Output = Tensor<shape![Batch, Classes]>;

    #[track_caller]
    fn forward(&self, images: &X) -> Self::Output {
        self.head.forward(&self.features(images))
    }
}
