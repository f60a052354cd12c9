//! Ops that take positions from a tensor.
//!
//! An index outside its axis, negative ones too, is an error at evaluation that names the op's line.

use super::{Operand, Tensor};
use crate::ir::{DType, Element, Index, Number};
use crate::shape::{At, Dim, ExpandsTo, IndexAxes, Rows, Shape, Size, Then, check};

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The rows at `index`: `[N, rest..]` and `[I..]` give `[I.., rest..]`. PyTorch's `x[index]`.
    #[track_caller]
    pub fn gather_rows<R>(&self, index: &Tensor<R, impl Index>) -> Tensor<<S as Rows<R>>::Out, T>
    where
        S: Rows<R>,
    {
        Tensor::checked(self.raw.gather_rows(&index.raw))
    }

    /// A copy with `rows` at `index`: the reverse of [`gather_rows`](Self::gather_rows). Of repeated indices the last
    /// wins. PyTorch's `x[index] = rows`.
    ///
    /// `rows` is a number, or a tensor that broadcasts to `[I.., rest..]`.
    #[track_caller]
    pub fn scatter_rows<R>(
        &self,
        index: &Tensor<R, impl Index>,
        rows: impl Operand<T, Shape: ExpandsTo<<S as Rows<R>>::Out>>,
    ) -> Self
    where
        S: Rows<R>,
    {
        Self::checked(self.raw.scatter_rows(&index.raw, &rows.raw(), false))
    }

    /// [`scatter_rows`](Self::scatter_rows), adding to what is there. PyTorch's `index_add` on the first axis.
    #[track_caller]
    pub fn scatter_add_rows<R>(
        &self,
        index: &Tensor<R, impl Index>,
        rows: impl Operand<T, Shape: ExpandsTo<<S as Rows<R>>::Out>>,
    ) -> Self
    where
        S: Rows<R>,
        T: Number,
    {
        Self::checked(self.raw.scatter_rows(&index.raw, &rows.raw(), true))
    }

    /// For axis 1, `out[i][j] = self[i][index[i][j]]`. The other axes must be equal.
    #[track_caller]
    pub fn gather<const AXIS: isize, R: At<AXIS>>(&self, index: &Tensor<R, impl Index>) -> Tensor<R, T>
    where
        S: At<AXIS, Without: IndexAxes<R::Without>>,
    {
        Tensor::checked(self.raw.gather(AXIS, &index.raw))
    }

    /// A copy in which, for axis 1, `out[i][index[i][j]] = values[i][j]`. Of repeated indices the last wins.
    ///
    /// `values` is a number, or a tensor that broadcasts to the index's shape.
    #[track_caller]
    pub fn scatter<const AXIS: isize, R: At<AXIS>>(
        &self,
        index: &Tensor<R, impl Index>,
        values: impl Operand<T, Shape: ExpandsTo<R>>,
    ) -> Self
    where
        S: At<AXIS, Without: IndexAxes<R::Without>>,
    {
        Self::checked(self.raw.scatter(AXIS, &index.raw, &values.raw(), false))
    }

    /// [`scatter`](Self::scatter), adding to what is there.
    #[track_caller]
    pub fn scatter_add<const AXIS: isize, R: At<AXIS>>(
        &self,
        index: &Tensor<R, impl Index>,
        values: impl Operand<T, Shape: ExpandsTo<R>>,
    ) -> Self
    where
        S: At<AXIS, Without: IndexAxes<R::Without>>,
        T: Number,
    {
        Self::checked(self.raw.scatter(AXIS, &index.raw, &values.raw(), true))
    }

    /// A new last axis of `C` classes, with a 1 at each index.
    #[track_caller]
    pub fn one_hot<C: Dim>(&self) -> Tensor<Then<S, C>>
    where
        T: Index,
    {
        const { check::require([check::constant("one_hot", C::AXIS)]) };
        self.one_hot_sized(Size::<C>::constant())
    }

    /// [`one_hot`](Self::one_hot) with a run-time number of classes.
    #[track_caller]
    pub fn one_hot_sized<C: Dim>(&self, classes: Size<C>) -> Tensor<Then<S, C>>
    where
        T: Index,
    {
        Tensor::wrap(self.raw.one_hot(classes.get()).cast(DType::F32))
    }
}
