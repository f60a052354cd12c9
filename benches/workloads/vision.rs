//! The workloads of convolutional networks, on random weights.

use shapewise::models::{Images, ResNet};
use shapewise::network::Config;
use shapewise::prelude::*;

use crate::mobilenet::MobileNet;
use crate::unet::{Batch, Unet};
use crate::{Run, Setup, steps};

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Step,
    Inference,
    TracedInference,
}

/// `resnet18_bN`, `mobilenet_bN`, or a step of those or of `unet` as in `unet_train_bN`. `xS` after any sets the side
/// of the images, and `_traced` after an inference asks for a graph that is built once.
pub fn workload(name: &str, setup: Setup) -> Option<Result<Run>> {
    let (kind, sizes) = name.trim_end_matches("_traced").rsplit_once("_b")?;
    let default_side = if kind == "unet_train" { "28" } else { "224" };
    let (batch, side) = sizes.split_once('x').unwrap_or((sizes, default_side));
    let sizes = [batch.parse().ok()?, side.parse().ok()?];
    let task = match (kind.ends_with("_train"), name.ends_with("_traced")) {
        (true, true) => return None,
        (true, false) => Task::Step,
        (false, true) => Task::TracedInference,
        (false, false) => Task::Inference,
    };
    let rng = &mut Rng::new(0);
    Some(match kind {
        "resnet18" | "resnet18_train" => {
            let forward =
                |model: &ResNet, images: &DynTensor| model.forward(&(images.fit() as Images)).into_dyn();
            resnet18(rng).and_then(|model| classifier(model, forward, task, sizes, setup))
        }
        "mobilenet" | "mobilenet_train" => {
            classifier(MobileNet::new(rng), MobileNet::forward, task, sizes, setup)
        }
        "unet_train" => unet(sizes, setup),
        _ => return None,
    })
}

fn resnet18(rng: &mut Rng) -> Result<ResNet> {
    ResNet::new(&Config::from_json(r#"{"architecture": "resnet18", "num_classes": 1000}"#)?, rng)
}

fn optimizer() -> Optimizer<impl UpdateRule> {
    AdamW::new(1e-3).clip_norm(1.0)
}

fn classifier<M: Module + 'static>(
    mut model: M,
    forward: fn(&M, &DynTensor) -> DynTensor,
    task: Task,
    [batch, side]: [usize; 2],
    setup: Setup,
) -> Result<Run> {
    let rng = &mut Rng::new(1);
    let images = DynTensor::uniform_sized(Sizes::any([batch, 3, side, side]), rng).to_device(setup.device)?;
    if task == Task::Step {
        let labels = (0..batch).map(|_| rng.below(1000) as u32).collect();
        let labels = DynTensor::from_vec(labels, [batch])?.to_device(setup.device)?;
        return steps(model, setup, optimizer(), (images, labels), move |model, (images, labels)| {
            cross_entropy(&forward(model, images), labels)
        });
    }
    model.to_device(setup.device)?;
    model.set_training(false);
    if task == Task::Inference {
        return Ok(Box::new(move || forward(&model, &images).eval()));
    }
    let mut traced = trace(&images, |images| forward(&model, images))?;
    // Two in turn, since a trace skips the work on an input that it has just seen.
    let mut inputs = [&images * 0.5, images];
    inputs.iter().try_for_each(Tensor::eval)?;
    Ok(Box::new(move || {
        inputs.swap(0, 1);
        traced.call(&inputs[0]).map(drop)
    }))
}

fn unet([batch, side]: [usize; 2], setup: Setup) -> Result<Run> {
    let rng = &mut Rng::new(0);
    dim!(Side);
    let sizes = sizes![Batch::size(batch), 1, Side::size(side), Side::size(side)];
    let images = Tensor::normal_sized(sizes, rng).to_device(setup.device)?;
    let noise = Tensor::normal_sized(sizes, rng).to_device(setup.device)?;
    let time =
        Tensor::normal_sized(sizes![Batch::size(batch), Size::fixed()], rng).to_device(setup.device)?;
    steps(Unet::new(rng), setup, optimizer(), (images, time, noise), |model, (images, time, noise)| {
        mse_loss(&model.forward(images, time), noise)
    })
}
