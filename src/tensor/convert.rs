//! Copies into slices, and to and from other libraries' arrays.

use super::Tensor;
use crate::error::{Error, Result};
use crate::ir::Element;
use crate::shape::Shape;

impl<S: Shape, T: Element> Tensor<S, T> {
    /// Writes the elements to `slice`, in row-major order.
    ///
    /// # Errors
    /// As for [`eval`](Self::eval), or if the slice has another length.
    pub fn copy_to_slice(&self, slice: &mut [T]) -> Result<()> {
        if slice.len() != self.len() {
            return Err(Error::shape(
                "copy_to_slice",
                format!("the shape {} has {} elements, the slice {}", self.raw, self.len(), slice.len()),
            ));
        }
        slice.copy_from_slice(&self.node().array()?.dense()?);
        Ok(())
    }

    /// A copy of an `ndarray` array of any layout. It needs the feature `ndarray`.
    ///
    /// # Errors
    /// If its sizes do not fit the shape.
    #[cfg(feature = "ndarray")]
    pub fn from_ndarray<D: ndarray::Dimension>(array: &ndarray::ArrayRef<T, D>) -> Result<Self> {
        super::DynTensor::from_vec(crate::memory::try_collect(array.iter().copied())?, array.shape())?.typed()
    }

    /// A copy as an `ndarray` array. It needs the feature `ndarray`.
    ///
    /// # Errors
    /// As for [`eval`](Self::eval), or if `D` has another number of axes.
    #[cfg(feature = "ndarray")]
    pub fn to_ndarray<D: ndarray::Dimension>(&self) -> Result<ndarray::Array<T, D>> {
        let array = ndarray::ArrayD::from_shape_vec(self.node().shape(), self.to_vec()?)
            .and_then(ndarray::ArrayD::into_dimensionality);
        array.map_err(|_| {
            Error::shape(
                "to_ndarray",
                format!("the shape {} does not have {} axes", self.raw, D::NDIM.unwrap_or(0)),
            )
        })
    }
}
