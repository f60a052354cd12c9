//! Ops that take positions from a tensor.
//!
//! An index outside its axis, negative ones too, is an error at evaluation that names the op's line. So is a sum that
//! overflows `u8`, `u32` or `i32`.

use std::borrow::Cow;

use paste::paste;

use super::raw::Raw;
use super::{Operand, Tensor};
use crate::ir::{DType, Element, Number, Reduction};
use crate::shape::{
    At, Dim, DimAt, ExpandsTo, First, FurtherAxes, IndexAxes, Indexes, Rows, Shape, Size, Then, With, check,
};

/// An operand that is to broadcast to the shape `To`.
fn expanding<To: Shape, T, V: Operand<T>>(values: &V) -> Cow<'_, Raw> {
    const { check::require([check::expands(V::Shape::AXES, To::AXES)]) };
    values.raw()
}

/// Each way to combine what is scattered with what is there, by elements and by rows.
macro_rules! scatters {
    ($($name:ident = $reduction:ident, $what:literal, $note:literal;)*) => { paste! {$(
        #[doc = concat!("[`scatter`](Self::scatter), ", $what, " what is there. ", $note)]
        #[track_caller]
        pub fn $name<const AXIS: isize, R: At<AXIS>>(
            &self,
            index: &Tensor<R, impl Indexes<DimAt<S, AXIS>>>,
            values: impl Operand<T, Shape: ExpandsTo<R>>,
        ) -> Self
        where
            S: At<AXIS, Without: IndexAxes<R::Without>>,
            T: Number,
        {
            const { check::require([check::same_shape(S::Without::AXES, R::Without::AXES)]) };
            Self::checked(self.raw.scatter(AXIS, &index.raw, &expanding::<R, _, _>(&values), Some(Reduction::$reduction)))
        }

        #[doc = concat!("[`scatter_rows`](Self::scatter_rows), ", $what, " what is there. ", $note)]
        #[track_caller]
        pub fn [<$name _rows>]<R>(
            &self,
            index: &Tensor<R, impl Indexes<First<S>>>,
            rows: impl Operand<T, Shape: ExpandsTo<<S as Rows<R>>::Out>>,
        ) -> Self
        where
            S: Rows<R>,
            T: Number,
        {
            Self::checked(self.raw.scatter_rows(stringify!([<$name _rows>]), &index.raw, &expanding::<<S as Rows<R>>::Out, _, _>(&rows), Some(Reduction::$reduction)))
        }
    )*}};
}

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The rows at `index`: `[N, rest..]` and `[I..]` give `[I.., rest..]`. PyTorch's `x[index]`.
    #[track_caller]
    pub fn gather_rows<R>(&self, index: &Tensor<R, impl Indexes<First<S>>>) -> Tensor<<S as Rows<R>>::Out, T>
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
        index: &Tensor<R, impl Indexes<First<S>>>,
        rows: impl Operand<T, Shape: ExpandsTo<<S as Rows<R>>::Out>>,
    ) -> Self
    where
        S: Rows<R>,
    {
        Self::checked(self.raw.scatter_rows(
            "scatter_rows",
            &index.raw,
            &expanding::<<S as Rows<R>>::Out, _, _>(&rows),
            None,
        ))
    }

    /// For axis 1, `out[i][j] = self[i][index[i][j]]`. The other axes must be equal.
    #[track_caller]
    pub fn gather<const AXIS: isize, R: At<AXIS>>(
        &self,
        index: &Tensor<R, impl Indexes<DimAt<S, AXIS>>>,
    ) -> Tensor<R, T>
    where
        S: At<AXIS, Without: IndexAxes<R::Without>>,
    {
        const { check::require([check::same_shape(S::Without::AXES, R::Without::AXES)]) };
        Tensor::checked(self.raw.gather(AXIS, &index.raw))
    }

    /// A copy in which, for axis 1, `out[i][index[i][j]] = values[i][j]`. Of repeated indices the last wins.
    ///
    /// `values` is a number, or a tensor that broadcasts to the index's shape.
    #[track_caller]
    pub fn scatter<const AXIS: isize, R: At<AXIS>>(
        &self,
        index: &Tensor<R, impl Indexes<DimAt<S, AXIS>>>,
        values: impl Operand<T, Shape: ExpandsTo<R>>,
    ) -> Self
    where
        S: At<AXIS, Without: IndexAxes<R::Without>>,
    {
        const { check::require([check::same_shape(S::Without::AXES, R::Without::AXES)]) };
        Self::checked(self.raw.scatter(AXIS, &index.raw, &expanding::<R, _, _>(&values), None))
    }

    scatters! {
        scatter_add = Sum, "adding to", "";
        scatter_max = Max, "keeping the maximum of the values and", "NaN wins, and ties split the gradient.";
        scatter_min = Min, "keeping the minimum of the values and", "NaN wins, and ties split the gradient.";
    }

    /// The elements at a list of positions along an axis: `x.index_select::<1, _>(&index)`.
    #[track_caller]
    pub fn index_select<const AXIS: isize, R: At<0, Without: FurtherAxes<()>>>(
        &self,
        index: &Tensor<R, impl Indexes<DimAt<S, AXIS>>>,
    ) -> Tensor<With<S, AXIS, R::Dim>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(self.raw.index_select(AXIS, &index.raw))
    }

    /// A copy with `values` added where [`index_select`](Self::index_select) would read them. They are a number, or a
    /// tensor that broadcasts to the shape that it gives.
    #[track_caller]
    pub fn index_add<const AXIS: isize, R: At<0, Without: FurtherAxes<()>>>(
        &self,
        index: &Tensor<R, impl Indexes<DimAt<S, AXIS>>>,
        values: impl Operand<T, Shape: ExpandsTo<With<S, AXIS, R::Dim>>>,
    ) -> Self
    where
        S: At<AXIS>,
        T: Number,
    {
        Self::checked(self.raw.index_add(
            AXIS,
            &index.raw,
            &expanding::<With<S, AXIS, R::Dim>, _, _>(&values),
        ))
    }

    /// A new last axis of `C` classes, with a 1 at each index.
    #[track_caller]
    pub fn one_hot<C: Dim>(&self) -> Tensor<Then<S, C>>
    where
        T: Indexes<C>,
    {
        const { check::require([check::constant("one_hot", C::AXIS)]) };
        self.one_hot_sized(Size::<C>::constant())
    }

    /// [`one_hot`](Self::one_hot) with a run-time number of classes.
    #[track_caller]
    pub fn one_hot_sized<C: Dim>(&self, classes: Size<C>) -> Tensor<Then<S, C>>
    where
        T: Indexes<C>,
    {
        Tensor::wrap(self.raw.one_hot(classes.get()).cast(DType::F32))
    }
}
