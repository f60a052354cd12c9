//! A recipe for CIFAR, whole: a folder of pictures, workers, crops, flips, mixup, an EMA, early stopping and the best checkpoint.

use std::path::Path;

use shapewise::prelude::*;

use crate::common::*;

type Images = Tensor<shape![Batch, 3, 32, 32]>;
type Examples = (Images, Tensor<shape![Batch, 3]>);
type Unit<const I: usize, const O: usize> = (Conv2d<I, O, 3, 1, 1>, BatchNorm<Const<O>>, Relu);

#[derive(Module, Clone)]
struct Net {
    stem: (Unit<3, 8>, MaxPool2d<2>),
    residual: Unit<8, 8>,
    head: Linear<128, 3>,
}

impl Net {
    fn new(rng: &mut Rng) -> Self {
        Self {
            stem: ((Conv2d::new(rng), BatchNorm::new(), Relu), MaxPool2d),
            residual: (Conv2d::new(rng), BatchNorm::new(), Relu),
            head: Linear::new(rng),
        }
    }

    fn forward(&self, images: &Images) -> Tensor<shape![Batch, 3]> {
        let x = self.stem.forward(images);
        let x = &x + self.residual.forward(&x);
        self.head.forward(&x.max_pool2d::<4, 4, 0>().flatten())
    }

    fn accuracy(&self, (images, targets): &Examples) -> Tensor<shape![]> {
        self.forward(images).argmax::<1>().eq(targets.argmax::<1>()).cast::<f32>().mean_all()
    }
}

/// Noisy stripes across, stripes down, and squares, which crops and flips leave in their classes.
fn draw_pictures(root: &Path) {
    let mut rng = Rng::new(0);
    for (class, across, down) in [("across", 0, 1), ("down", 1, 0), ("squares", 1, 1)] {
        std::fs::create_dir_all(root.join(class)).unwrap();
        for number in 0..40 {
            let shift = rng.below(8) as u32;
            let picture = image::RgbImage::from_fn(32, 32, |x, y| {
                let is_light = ((x + shift) / 4 * across + (y + shift) / 4 * down) % 2;
                image::Rgb([(); 3].map(|()| 150 * is_light as u8 + rng.below(100) as u8))
            });
            picture.save(root.join(class).join(format!("{number}.png"))).unwrap();
        }
    }
}

#[test]
fn a_convolutional_net_learns_a_folder_and_its_best_average_is_kept() -> Result<()> {
    let root = folder("stripes");
    draw_pictures(&root.join("pictures"));
    let best = root.join("best.safetensors");

    let pictures = ImageFolder::<shape![Batch, 3, 32, 32]>::open(root.join("pictures"))?;
    let (training, validation) = pictures.split(0.2, 0)?;
    let training = training.transformed(|(images, labels), rng| {
        let images = images.random_crop::<32, 32, 4>(Border::Reflect, rng).random_horizontal_flip(0.5, rng);
        ((images - 0.5) / 0.25).mixup(&labels.one_hot::<Const<3>>(), 0.2, rng)
    });
    let validation = validation.transformed(|(images, labels), _| ((images - 0.5) / 0.25, labels.one_hot()));
    let training = Batches::new(training, 16)?.shuffled(0).only_full().prefetched(2);
    let validation = Batches::new(validation, 24)?;

    let mut model = Net::new(&mut Rng::new(0));
    let mut average = Ema::new(&model, 0.8);
    let schedule = Schedule::cosine(200, 0.0).warm_up(5);
    let mut optimizer = Sgd::new(0.01).nesterov(0.9).weight_decay(5e-4).schedule(schedule);
    let smoothed = CrossEntropy::new().label_smoothing(0.1);
    Trainer::new(&mut model, &mut optimizer, &training)
        .epochs(30)
        .validate_on(&validation)
        .metric("accuracy", Net::accuracy)
        .best_by_highest("accuracy")
        .early_stopping(4)
        .keep_best(&best)
        .ema(&mut average)
        .fit_compiled(|model, (images, targets)| smoothed.soft_loss(&model.forward(images), targets))?;

    // Nothing beats an accuracy of 1, so the run ends well before its 30 epochs of 6 steps.
    assert!((5 * 6..20 * 6).contains(&optimizer.steps()), "{}", optimizer.steps());
    let mut kept = Net::new(&mut Rng::new(1));
    kept.load_weights(&best)?;
    kept.set_training(false);
    assert_eq!(kept.accuracy(&validation.epoch(0).next().unwrap()?).item()?, 1.0);
    Ok(())
}
