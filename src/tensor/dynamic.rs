//! Ops of a `DynTensor` whose axes and windows are values, for models that are read from a file.

use super::raw::{Over, Raw, Reducer};
use super::{DynTensor, DynWindow, Tensor};
use crate::error::Result;
use crate::ir::{Element, Float, Index, Number, Pool, Reduction};
use crate::shape::describe::Settings;
use crate::shape::{Any, Dim, Dyn, Shape};

fn settings(windows: &[DynWindow]) -> Vec<Settings> {
    windows.iter().map(|window| window.0).collect()
}

macro_rules! reductions {
    ($($name:ident $op:literal where $bound:ident = $reducer:expr;)*) => {$(
        #[doc = concat!("[`", $op, "`](Self::", $op, ") over `axes`, which stay with size 1 if `keep` is set.")]
        #[track_caller]
        pub fn $name(&self, axes: &[isize], keep: bool) -> Result<Self>
        where
            T: $bound,
        {
            let over = if keep { Over::Keeping(axes) } else { Over::Dropping(axes) };
            Ok(Self::wrap(self.raw.reduce($op, $reducer, over)?))
        }
    )*};
}

/// Ops that take their axes and windows as values. A negative axis counts from the end.
///
/// Each returns an [`Error::Shape`](crate::Error::Shape) where its typed namesake would panic on a shape error.
///
/// ```
/// # use shapewise::prelude::*;
/// let x = DynTensor::<f32>::ones_sized(Sizes::any([2, 3, 8, 8]));
/// let filters = DynTensor::ones_sized(Sizes::any([5, 3, 3, 3]));
/// let y = x.try_conv(&filters, &[DynWindow::new(2, 1, 1); 2], 1)?.try_permute(&[0, 2, 3, 1])?;
/// assert_eq!(y.sizes()[..], [2, 4, 4, 5]);
/// assert!(y.try_sum(&[4], false).is_err());
/// # Ok::<(), Error>(())
/// ```
impl<T: Element> Tensor<Any, T> {
    /// [`reshape`](Self::reshape) to `sizes`.
    pub fn try_reshape(&self, sizes: &[usize]) -> Result<Self> {
        self.raw.reshape_sized(sizes, Any::AXES).map(Self::wrap)
    }

    /// [`expand`](Self::expand) to `sizes`.
    pub fn try_expand(&self, sizes: &[usize]) -> Result<Self> {
        self.raw.expand(sizes).map(Self::wrap)
    }

    /// [`permute`](Self::permute): axis `i` of the result is axis `order[i]`.
    pub fn try_permute(&self, order: &[isize]) -> Result<Self> {
        self.raw.permute(order).map(Self::wrap)
    }

    /// [`slice`](Self::slice): `len` elements of `axis` from `start` on, `step` apart.
    pub fn try_slice(&self, axis: isize, start: usize, len: usize, step: usize) -> Result<Self> {
        self.raw.slice("slice", axis, start, step, len).map(Self::wrap)
    }

    /// [`cat_all`](Self::cat_all) along `axis`.
    #[track_caller]
    pub fn try_cat(pieces: &[&Self], axis: isize) -> Result<Self> {
        let pieces: Vec<&Raw> = pieces.iter().map(|piece| &piece.raw).collect();
        Ok(Self::wrap(Raw::cat(&pieces, axis, Dyn::AXIS)?))
    }

    /// [`gather`](Self::gather) along `axis`.
    #[track_caller]
    pub fn try_gather(&self, axis: isize, index: &DynTensor<impl Index>) -> Result<Self> {
        Ok(Self::wrap(self.raw.gather(axis, &index.raw)?))
    }

    reductions! {
        try_sum "sum" where Number = Reducer::Plain(Reduction::Sum);
        try_mean "mean" where Float = Reducer::Mean;
        try_max "max" where Number = Reducer::Plain(Reduction::Max);
        try_min "min" where Number = Reducer::Plain(Reduction::Min);
    }
}

/// The same for floats. There are 1 to 3 `windows`, one for each of the last axes: an image takes two.
impl<T: Float> Tensor<Any, T> {
    /// [`softmax`](Self::softmax) along `axis`.
    #[track_caller]
    pub fn try_softmax(&self, axis: isize) -> Result<Self> {
        Ok(Self::wrap(self.raw.softmax(axis, false)?))
    }

    /// Slides a weight `[out, in / groups, kernel..]` over `[.., in, positions..]`, padded with zeros.
    #[track_caller]
    pub fn try_conv(&self, weight: &Self, windows: &[DynWindow], groups: usize) -> Result<Self> {
        Ok(Self::wrap(self.raw.convolve("conv", &weight.raw, &settings(windows), groups)?))
    }

    /// Transposed convolution with a weight `[in, out / groups, kernel..]`, as PyTorch's `conv_transpose2d`.
    #[track_caller]
    pub fn try_conv_transpose(
        &self,
        weight: &Self,
        windows: &[DynWindow],
        output_padding: &[usize],
        groups: usize,
    ) -> Result<Self> {
        let settings = settings(windows);
        Ok(Self::wrap(self.raw.convolve_transposed(
            "conv_transpose",
            &weight.raw,
            &settings,
            output_padding,
            groups,
        )?))
    }

    /// The maximum of each window of the sizes `kernel`. Padding never wins.
    #[track_caller]
    pub fn try_max_pool(&self, kernel: &[usize], windows: &[DynWindow]) -> Result<Self> {
        Ok(Self::wrap(self.raw.pool("max_pool", Pool::Max, kernel, &settings(windows))?))
    }

    /// The mean of each window of the sizes `kernel`. Padding counts, as zeros.
    #[track_caller]
    pub fn try_avg_pool(&self, kernel: &[usize], windows: &[DynWindow]) -> Result<Self> {
        Ok(Self::wrap(self.raw.pool("avg_pool", Pool::Average, kernel, &settings(windows))?))
    }
}
