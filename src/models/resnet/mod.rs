//! ResNet. `ImageClassifier` has the same body.

mod outline;
mod stages;

pub(super) use stages::Stages;

use super::fields::Fields;
use super::loading::load;
use super::settings::architectures::timm;
use super::{Batch, Classes, Height, ModelFiles, Width, limits};
use crate::io::Config;
use crate::prelude::*;
use crate::{TensorOf, Visitor};

/// Images with `C` channels. A classifier takes red, green and blue, normalized as its config says.
pub type Images<const C: usize = 3> = Tensor<shape![Batch, { C }, Height, Width]>;

/// ResNet-18 and ResNet-34, with the names that timm and torchvision give their parameters.
#[derive(Clone, Debug)]
pub struct ResNet {
    stages: Stages,
    /// The classifier. To fine-tune for other classes, put a new one here.
    pub fc: Dense<Const<512>, Classes>,
}

#[diagnostic::do_not_recommend]
impl Module for ResNet {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.stages.visit(visitor);
        visitor.child("fc", &self.fc);
    }
}

impl ResNet {
    /// The model of a timm `config.json`, with random weights.
    ///
    /// # Errors
    /// If it is of another architecture, or has an option that is not implemented.
    pub fn new(config: &Config, rng: &mut Rng) -> Result<Self> {
        // A config of transformers has no `architecture`, and is refused by its own word for that.
        config.only("model_type", &["timm_wrapper".into()])?;
        // The deeper ones have 2048 features, and so another type.
        config.kind("architecture", &["resnet18", "resnet34"])?;
        let config = &timm(config)?;
        let (stages, _) = Stages::new(config, rng)?;
        let classes = config.size("num_classes", limits::OUTPUTS)?;
        Ok(Self { stages, fc: Dense::new_sized(Size::fixed(), classes, rng) })
    }

    /// The model in `files`, in evaluation mode.
    ///
    /// # Errors
    /// As for [`new`](Self::new), or if the weights cannot be read or do not fit.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        load(files, Precision::F32, Self::new, Ok)
    }

    /// What the classifier is given.
    pub fn features(
        &self,
        images: &impl TensorOf<shape![Batch, 3, Height, Width]>,
    ) -> Tensor<shape![Batch, 512]> {
        self.stages.forward(images.tensor()).fit()
    }
}

impl<X: TensorOf<shape![Batch, 3, Height, Width]>> Forward<X> for ResNet {
    type Output = Tensor<shape![Batch, Classes]>;

    fn forward(&self, images: &X) -> Self::Output {
        self.fc.forward(&self.features(images))
    }
}
