//! Resizing images.

use std::panic::Location;

use super::Tensor;
use super::raw::{self, Raw};
use crate::error::Result;
use crate::graph::{Filter, Kernel, Node};
use crate::ir::{DType, Float, Site};
use crate::shape;
use crate::shape::{Dim, Doubling, FitsKernel, One, Pool2d, Shape, Size, check};

/// How new pixels are made from old ones. Only the antialiased ways smooth an image as they shrink it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resampling {
    /// Each is a copy of one. PyTorch's `mode="nearest"`.
    #[default]
    Nearest,
    /// Each is a weighted mean of four. PyTorch's `mode="bilinear"`.
    Bilinear,
    /// The same with `align_corners=True`: the pixels in the corners keep their values.
    BilinearCorners,
    /// Each is a weighted sum of sixteen, and may overshoot them. PyTorch's `mode="bicubic"`.
    Bicubic,
    /// The same with `align_corners=True`.
    BicubicCorners,
    /// `Bilinear` over as many more pixels as the image shrinks. PyTorch's `antialias=True`, which follows Pillow.
    BilinearAntialiased,
    /// The same for `Bicubic`.
    BicubicAntialiased,
}

/// Two axes of positions.
pub(crate) type Plane = shape![One, One];
pub(crate) type Upsampled<S> = <S as FitsKernel<Plane>>::Swept<<S as FitsKernel<Plane>>::Leading, Doubling>;

impl<S: Shape, T: Float> Tensor<S, T> {
    /// Resizes the last two axes to `Y` by `X`. PyTorch's `interpolate`.
    #[track_caller]
    pub fn resize2d<Y: Dim, X: Dim>(&self, resampling: Resampling) -> Tensor<S::Resized<Y, X>, T>
    where
        S: Pool2d,
    {
        const { check::require([check::all_constant("resize2d", <shape![Y, X]>::AXES)]) };
        self.resize2d_sized(Size::constant(), Size::constant(), resampling)
    }

    /// [`resize2d`](Self::resize2d) to run-time sizes, such as another tensor's.
    #[track_caller]
    pub fn resize2d_sized<Y: Dim, X: Dim>(
        &self,
        height: Size<Y>,
        width: Size<X>,
        resampling: Resampling,
    ) -> Tensor<S::Resized<Y, X>, T>
    where
        S: Pool2d,
    {
        Tensor::checked(resize(&self.raw, [height.get(), width.get()], resampling))
    }

    /// Doubles the last two axes. A [`Half<D>`](crate::shape::Half) becomes `D` again, which must be even.
    #[track_caller]
    pub fn upsample2d(&self, resampling: Resampling) -> Tensor<Upsampled<S>, T>
    where
        S: FitsKernel<Plane>,
    {
        const { check::require([check::upsample(S::AXES, <Upsampled<S>>::AXES)]) };
        Tensor::checked(upsample(&self.raw, resampling))
    }
}

#[track_caller]
pub(crate) fn upsample(images: &Raw, resampling: Resampling) -> Result<Node> {
    let sizes = [images.size("upsample2d", -2)?, images.size("upsample2d", -1)?];
    resize(images, sizes.map(|size| size.saturating_mul(2)), resampling)
}

#[track_caller]
fn resize(images: &Raw, sizes: [usize; 2], resampling: Resampling) -> Result<Node> {
    const OP: &str = "resize2d";
    let height = images.axis(OP, -2)?;
    let is_in_range = |&size: &usize| (1..=u32::MAX as usize).contains(&size);
    if !sizes.iter().chain(&images.node.shape()[height..]).all(is_in_range) {
        let problem = format_args!(
            "cannot resize the shape {images} to {sizes:?}: each side must be 1 to {}",
            u32::MAX
        );
        return raw::fail(OP, problem);
    }
    let site = Location::caller();
    let rows = resize_axis(&images.node.widened(), height, sizes[0], resampling, site);
    Ok(resize_axis(&rows, height + 1, sizes[1], resampling, site).cast(images.node.dtype()))
}

/// The places on the old axis are computed as PyTorch computes them, so that they are rounded alike.
fn resize_axis(x: &Node, axis: usize, len: usize, resampling: Resampling, site: Site) -> Node {
    use Resampling::*;
    let size = x.shape()[axis];
    if len == size {
        return x.clone();
    }
    let positions = Node::iota(&[len], DType::U32);
    let kernel = match resampling {
        Nearest if len.is_multiple_of(size) => return x.repeat(axis, len / size, true),
        Nearest => {
            let places = positions.cast(DType::F32).mul(f64::from(size as f32 / len as f32));
            return x.sample_nearest(axis, &places, site);
        }
        Bilinear | BilinearCorners | BilinearAntialiased => Kernel::Linear,
        Bicubic | BicubicCorners => Kernel::Cubic(-0.75),
        BicubicAntialiased => Kernel::Cubic(-0.5),
    };
    let (positions, step) = (positions.cast(x.dtype()), size as f64 / len as f64);
    let sources = match resampling {
        BilinearCorners | BicubicCorners => positions.mul((size - 1) as f64 / (len - 1).max(1) as f64),
        Bilinear => positions.add(0.5).mul(step).sub(0.5).max(0.0),
        _ => positions.add(0.5).mul(step).sub(0.5),
    };
    let is_antialiased = matches!(resampling, BilinearAntialiased | BicubicAntialiased);
    let stretch = if is_antialiased { step.max(1.0) } else { 1.0 };
    x.interpolate(axis, &sources, Filter { kernel, stretch, excludes_outside: is_antialiased }, site)
}
