//! Discrete Fourier transforms along one axis.

use super::{Complex, Tensor, shape_error};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Float;
use crate::shape::{At, Bins, Dim, DimAt, Shape, Size, With, check};

impl<S: Shape, T: Float> Tensor<S, T> {
    /// The FFT of `N` real values along an axis: the `N / 2 + 1` frequencies from 0 on, which the others mirror.
    ///
    /// Any length takes `N log N` time. A GPU sends it through the host.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let spectrum = Tensor::new([1.0f32, 2.0, 3.0, 4.0]).rfft::<0>();
    /// assert_eq!(spectrum.re.to_vec()?, [10.0, -2.0, -2.0]);
    /// assert_eq!(spectrum.irfft::<0, Const<4>>().to_vec()?, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If the axis has a run-time size of 0.
    #[track_caller]
    pub fn rfft<const AXIS: isize>(&self) -> Complex<With<S, AXIS, Bins<DimAt<S, AXIS>>>, T>
    where
        S: At<AXIS>,
    {
        const { check::require([check::not_empty("rfft", DimAt::<S, AXIS>::SIZE)]) };
        Complex::checked(self.raw.rfft(AXIS))
    }
}

impl<S: Shape, T: Float> Complex<S, T> {
    #[track_caller]
    fn checked(parts: Result<[Node; 2]>) -> Self {
        let [re, im] = shape_error::each(parts);
        Self { re: Tensor::checked(re), im: Tensor::checked(im) }
    }

    /// The FFT along an axis: `y[k]` is the sum of `x[n] e^(-2πi kn / N)`. For two axes, call it twice.
    ///
    /// Any length takes `N log N` time. A GPU sends it through the host.
    ///
    /// # Panics
    /// If the axis has a run-time size of 0.
    #[doc(alias = "fft2", alias = "fftn")]
    #[track_caller]
    pub fn fft<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
    {
        const { check::require([check::not_empty("fft", DimAt::<S, AXIS>::SIZE)]) };
        Self::checked(self.re.raw.fft(&self.im.raw, AXIS, false))
    }

    /// The inverse of [`fft`](Self::fft), which divides by the length.
    #[track_caller]
    pub fn ifft<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
    {
        const { check::require([check::not_empty("ifft", DimAt::<S, AXIS>::SIZE)]) };
        Self::checked(self.re.raw.fft(&self.im.raw, AXIS, true))
    }

    /// The `N` real values that this is the [`rfft`](Tensor::rfft) of.
    ///
    /// With fewer than `N / 2 + 1` frequencies, the higher ones are zeros. More are a mistake. The imaginary parts at 0, and at
    /// `N / 2` for an even `N`, are ignored.
    #[track_caller]
    pub fn irfft<const AXIS: isize, N: Dim>(&self) -> Tensor<With<S, AXIS, N>, T>
    where
        S: At<AXIS>,
    {
        const {
            check::require([check::constant("irfft", N::AXIS), check::irfft(DimAt::<S, AXIS>::SIZE, N::SIZE)])
        };
        self.irfft_sized::<AXIS, N>(Size::constant())
    }

    /// [`irfft`](Self::irfft) to a run-time size.
    ///
    /// # Panics
    /// If there are more than `len / 2 + 1` frequencies, or either size is 0.
    #[track_caller]
    pub fn irfft_sized<const AXIS: isize, N: Dim>(&self, len: Size<N>) -> Tensor<With<S, AXIS, N>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(self.re.raw.irfft(&self.im.raw, AXIS, len.get()))
    }
}
