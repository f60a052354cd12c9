//! Random changes to a batch of images. What is drawn is a tensor like any other, so one plan serves every draw.

use super::{Rng, Tensor, shape_error};
use crate::ir::{Element, Float};
use crate::shape;
use crate::shape::{Any, At, Const, Dim, DimAt, Same, Shape, Size, check};

/// What lies around an image, where a crop reaches past its edge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Border {
    /// Zeros. torchvision's `constant`.
    #[default]
    Zeros,
    /// Its mirror image, without the edge: `c b | a b c | b a`. The image must be larger than the padding.
    Reflect,
    /// Copies of its edge: `a a | a b c | c c`.
    Edge,
}

/// A shape `[.., channels, height, width]`.
#[diagnostic::on_unimplemented(
    message = "expected images of a shape `[.., channels, height, width]`, found `{Self}`",
    note = "grey images need an axis of one channel, which `.unsqueeze::<-3>()` adds"
)]
pub trait ImageShape: Shape {
    /// Their height.
    type Height: Dim;
    /// Their width.
    type Width: Dim;
    /// With another height and width.
    type Cropped<Y: Dim, X: Dim>: Shape;
}
#[diagnostic::do_not_recommend]
impl<P: Shape, C: Dim, H: Dim, W: Dim> ImageShape for shape![..P, C, H, W] {
    type Height = H;
    type Width = W;
    type Cropped<Y: Dim, X: Dim> = shape![..P, C, Y, X];
}
#[diagnostic::do_not_recommend]
impl ImageShape for Any {
    type Height = shape::Dyn;
    type Width = shape::Dyn;
    type Cropped<Y: Dim, X: Dim> = Self;
}

impl<S: Shape, T: Element> Tensor<S, T> {
    /// Pads each image by `PADDING` on all sides, and cuts `HEIGHT` by `WIDTH` out of it, at a random place of its own.
    /// torchvision's `RandomCrop`. A crop that is larger than the padded image fails the build.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let (images, rng) = (Tensor::<shape![64, 3, 32, 32]>::ones(), &mut Rng::new(0));
    /// let augmented = images.random_crop::<32, 32, 4>(Border::Reflect, rng).random_horizontal_flip(0.5, rng);
    /// # assert_eq!(augmented.mean_all().item()?, 1.0);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn random_crop<const HEIGHT: usize, const WIDTH: usize, const PADDING: usize>(
        &self,
        border: Border,
        rng: &mut Rng,
    ) -> Tensor<S::Cropped<Const<HEIGHT>, Const<WIDTH>>, T>
    where
        S: ImageShape,
    {
        const {
            check::require([
                check::crop(Some(HEIGHT), S::Height::SIZE, PADDING),
                check::crop(Some(WIDTH), S::Width::SIZE, PADDING),
            ])
        };
        self.random_crop_sized(Size::constant(), Size::constant(), PADDING, border, rng)
    }

    /// [`random_crop`](Self::random_crop) with run-time sizes.
    #[track_caller]
    pub fn random_crop_sized<Y: Dim, X: Dim>(
        &self,
        height: Size<Y>,
        width: Size<X>,
        padding: usize,
        border: Border,
        rng: &mut Rng,
    ) -> Tensor<S::Cropped<Y, X>, T>
    where
        S: ImageShape,
    {
        Tensor::checked(self.raw.random_crop([height.get(), width.get()], padding, border, rng))
    }

    /// Exchanges left and right in each image with this probability, which is 0.5 in torchvision's `RandomHorizontalFlip`.
    ///
    /// # Panics
    /// If it is not between 0 and 1.
    #[track_caller]
    pub fn random_horizontal_flip(&self, probability: f64, rng: &mut Rng) -> Self
    where
        S: ImageShape,
    {
        Self::checked(self.raw.random_flip("random_horizontal_flip", -1, probability, rng))
    }

    /// [`random_horizontal_flip`](Self::random_horizontal_flip) for top and bottom.
    #[track_caller]
    pub fn random_vertical_flip(&self, probability: f64, rng: &mut Rng) -> Self
    where
        S: ImageShape,
    {
        Self::checked(self.raw.random_flip("random_vertical_flip", -2, probability, rng))
    }

    /// Blends each example and its target with those before them in the batch, by one share that is drawn from
    /// `Beta(alpha, alpha)`. torchvision's `MixUp`.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let (images, labels) = (Tensor::<shape![2, 3, 8, 8]>::ones(), Tensor::new([7u32, 1]));
    /// let (images, targets) = images.mixup(&labels.one_hot::<Const<10>>(), 0.2, &mut Rng::new(0));
    /// # let logits = Tensor::<shape![2, 10]>::zeros();
    /// let loss = soft_cross_entropy(&logits, &targets);
    /// # assert!((loss.item()? - 10f32.ln()).abs() < 1e-6);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If `alpha` is not finite and above 0.
    #[track_caller]
    pub fn mixup<R: At<0>, U: Float>(
        &self,
        targets: &Tensor<R, U>,
        alpha: f64,
        rng: &mut Rng,
    ) -> (Self, Tensor<R, U>)
    where
        S: At<0, Dim: Same<DimAt<R, 0>>>,
        T: Float,
    {
        const { check::require([check::same(S::Dim::SIZE, R::Dim::SIZE)]) };
        let [examples, targets] = shape_error::each(self.raw.mixup(&targets.raw, alpha, rng));
        (Self::checked(examples), Tensor::checked(targets))
    }
}
