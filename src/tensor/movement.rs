//! Ops that rearrange elements. All but rolling and joining are views, which copy nothing.

use super::raw::Raw;
use super::{Tensor, shape_error};
use crate::ir::Element;
use crate::shape::compare::after;
use crate::shape::{
    At, Before, Const, Dim, DimAt, ExpandsTo, Insert, Joins, One, Permutes, Quot, Shape, Size, Sizes, Span,
    SplitHeads, Squeezable, Sum, Swap, Then, With, Without, check,
};

type Inserted<S, const AXIS: isize, D> = <S as Insert<AXIS>>::Out<D>;
type Joined<S, R, const AXIS: isize> =
    after!(Without<S, AXIS>: Joins<Without<R, AXIS>> => With<S, AXIS, Sum<DimAt<S, AXIS>, DimAt<R, AXIS>>>);
type Chunk<S, const AXIS: isize, const N: usize> = With<S, AXIS, Quot<DimAt<S, AXIS>, Const<N>>>;
type Pair<S, const AXIS: isize, A, B, T> = (Tensor<With<S, AXIS, A>, T>, Tensor<With<S, AXIS, B>, T>);

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The same elements, in the same order, in the shape `R`.
    ///
    /// Run-time dims of `R` take their sizes from this tensor's dims of the same names, and one may be new.
    /// Counts that differ, or named dims in another order, fail the build where the types tell.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// dim!(Batch);
    /// let flat = Tensor::<shape![Batch, 784]>::zeros_sized(sizes![Batch::size(5), 784]);
    /// assert_eq!(*flat.reshape::<shape![Batch, 28, 28]>().sizes(), [5, 28, 28]);
    /// ```
    #[track_caller]
    pub fn reshape<R: Shape>(&self) -> Tensor<R, T> {
        const {
            check::require([check::reshape(S::AXES, R::AXES), check::reshape_is_determined(S::AXES, R::AXES)])
        };
        Tensor::checked(self.raw.reshape(R::AXES))
    }

    /// [`reshape`](Self::reshape) to sizes that do not follow from this tensor's.
    #[track_caller]
    pub fn reshape_sized<R: Shape>(&self, sizes: Sizes<R>) -> Tensor<R, T> {
        const { check::require([check::reshape(S::AXES, R::AXES)]) };
        Tensor::checked(self.raw.reshape_sized(&sizes, R::AXES))
    }

    /// Merges the axes from `AXIS` on into `O`, which may be a name. A constant is checked at build.
    #[track_caller]
    pub fn flatten_from<const AXIS: isize, O: Dim>(&self) -> Tensor<Then<Before<S, AXIS>, O>, T>
    where
        S: At<AXIS>,
    {
        const { check::require([check::flatten(S::AXES.count_from(Before::<S, AXIS>::AXES.listed().0), O::SIZE)]) };
        Tensor::checked(self.raw.flatten(AXIS, O::AXIS))
    }

    /// Reorders the axes: axis `i` of the result is the `i`-th of the [`axes!`](crate::axes!).
    #[track_caller]
    pub fn permute<L: Permutes<S>>(&self) -> Tensor<L::Out, T> {
        Tensor::checked(self.raw.permute(L::AXES))
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose<const A: isize, const B: isize>(&self) -> Tensor<<S as Swap<A, B>>::Out, T>
    where
        S: Swap<A, B>,
    {
        Tensor::checked(self.raw.transpose(A, B))
    }

    /// Swaps the last two axes. PyTorch's `mT`.
    #[track_caller]
    pub fn t<R: Shape>(&self) -> Tensor<R, T>
    where
        S: Swap<-2, -1, Out = R>,
    {
        self.transpose::<-2, -1>()
    }

    /// Drops an axis of size 1.
    #[track_caller]
    pub fn squeeze<const AXIS: isize>(&self) -> Tensor<Without<S, AXIS>, T>
    where
        S: At<AXIS, Dim: Squeezable>,
    {
        const { check::require([check::same(Some(1), DimAt::<S, AXIS>::SIZE)]) };
        Tensor::checked(self.raw.squeeze(AXIS))
    }

    /// Adds a `1` that broadcasts, as the axis `AXIS` of the result.
    #[track_caller]
    pub fn unsqueeze<const AXIS: isize>(&self) -> Tensor<Inserted<S, AXIS, One>, T>
    where
        S: Insert<AXIS>,
    {
        Tensor::checked(self.raw.unsqueeze(AXIS))
    }

    /// Broadcasts to the constant shape `R`.
    #[track_caller]
    pub fn expand<R: Shape>(&self) -> Tensor<R, T>
    where
        S: ExpandsTo<R>,
    {
        const { check::require([check::all_constant("expand", R::AXES)]) };
        self.expand_sized(Sizes::constant())
    }

    /// [`expand`](Self::expand) to run-time sizes.
    #[track_caller]
    pub fn expand_sized<R: Shape>(&self, sizes: Sizes<R>) -> Tensor<R, T>
    where
        S: ExpandsTo<R>,
    {
        const { check::require([check::expands(S::AXES, R::AXES)]) };
        Tensor::checked(self.raw.expand(&sizes))
    }

    /// `L` elements of an axis, from `start` on. Another `start` compiles no new plan.
    #[track_caller]
    pub fn narrow<const AXIS: isize, L: Dim>(&self, start: usize) -> Tensor<With<S, AXIS, L>, T>
    where
        S: At<AXIS>,
    {
        const {
            check::require([
                check::constant("narrow", L::AXIS),
                check::narrow(L::SIZE, DimAt::<S, AXIS>::SIZE),
            ])
        };
        self.narrow_sized::<AXIS, L>(start, Size::constant())
    }

    /// [`narrow`](Self::narrow) to a run-time size.
    #[track_caller]
    pub fn narrow_sized<const AXIS: isize, L: Dim>(
        &self,
        start: usize,
        len: Size<L>,
    ) -> Tensor<With<S, AXIS, L>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(self.raw.slice("narrow", AXIS, start, 1, len.get()))
    }

    /// The elements at `index` of an axis, which goes. PyTorch's `select`.
    #[track_caller]
    pub fn at<const AXIS: isize>(&self, index: usize) -> Tensor<Without<S, AXIS>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(self.raw.at(AXIS, index))
    }

    /// Every `STEP`-th element of `START..END` along an axis. Python's `x[START:END:STEP]`.
    #[track_caller]
    pub fn slice<const AXIS: isize, const START: usize, const END: usize, const STEP: usize>(
        &self,
    ) -> Tensor<With<S, AXIS, Span<START, END, STEP>>, T>
    where
        S: At<AXIS>,
    {
        const { check::require([check::slice(START, END, STEP, DimAt::<S, AXIS>::SIZE)]) };
        self.slice_sized::<AXIS, _>(START, Size::constant(), STEP)
    }

    /// From `start` on, `len` elements of an axis, `step` apart.
    #[track_caller]
    pub fn slice_sized<const AXIS: isize, L: Dim>(
        &self,
        start: usize,
        len: Size<L>,
        step: usize,
    ) -> Tensor<With<S, AXIS, L>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(self.raw.slice("slice", AXIS, start, step, len.get()))
    }

    /// Reverses an axis.
    #[track_caller]
    pub fn flip<const AXIS: isize>(&self) -> Self
    where
        S: At<AXIS>,
    {
        Self::checked(self.raw.axis("flip", AXIS).map(|axis| self.node().flip(axis)))
    }

    /// Moves each element `shift` places on along an axis, and around its end.
    #[track_caller]
    pub fn roll<const AXIS: isize>(&self, shift: isize) -> Self
    where
        S: At<AXIS>,
    {
        Self::checked(self.raw.roll(AXIS, shift))
    }

    /// Joins two tensors along an axis: `a.cat::<1, _>(&b)`. The other axes must be equal.
    #[track_caller]
    pub fn cat<const AXIS: isize, R: At<AXIS>>(&self, other: &Tensor<R, T>) -> Tensor<Joined<S, R, AXIS>, T>
    where
        S: At<AXIS, Without: Joins<R::Without>>,
    {
        const { check::require([check::same_shape(Without::<S, AXIS>::AXES, R::Without::AXES)]) };
        Tensor::checked(Raw::cat(&[&self.raw, &other.raw], AXIS, Sum::<S::Dim, R::Dim>::AXIS))
    }

    /// Joins any number of tensors along an axis, which becomes `D`. Its size is checked at run time.
    #[track_caller]
    pub fn cat_all<const AXIS: isize, D: Dim>(pieces: &[Self]) -> Tensor<With<S, AXIS, D>, T>
    where
        S: At<AXIS>,
    {
        Tensor::checked(Raw::cat(&pieces.iter().map(|piece| &piece.raw).collect::<Vec<_>>(), AXIS, D::AXIS))
    }

    /// Joins `N` tensors along a new axis: `Tensor::stack::<0, _>([&a, &b])`.
    #[track_caller]
    pub fn stack<const AXIS: isize, const N: usize>(
        pieces: [&Self; N],
    ) -> Tensor<Inserted<S, AXIS, Const<N>>, T>
    where
        S: Insert<AXIS>,
    {
        Tensor::checked(Raw::stack(&pieces.map(|piece| &piece.raw), AXIS, Const::<N>::AXIS))
    }

    /// Joins any number of tensors along a new axis `D`. Its size is checked at run time.
    #[track_caller]
    pub fn stack_all<const AXIS: isize, D: Dim>(pieces: &[Self]) -> Tensor<Inserted<S, AXIS, D>, T>
    where
        S: Insert<AXIS>,
    {
        Tensor::checked(Raw::stack(&pieces.iter().map(|piece| &piece.raw).collect::<Vec<_>>(), AXIS, D::AXIS))
    }

    /// Cuts an axis into two, of sizes `A` and `B`.
    #[track_caller]
    pub fn split<const AXIS: isize, A: Dim, B: Dim>(&self) -> Pair<S, AXIS, A, B, T>
    where
        S: At<AXIS>,
    {
        const {
            check::require([
                check::constant("split", A::AXIS),
                check::constant("split", B::AXIS),
                check::split(DimAt::<S, AXIS>::SIZE, A::SIZE, B::SIZE),
            ])
        };
        self.split_sized::<AXIS, A, B>(Size::constant(), Size::constant())
    }

    /// [`split`](Self::split) into run-time sizes.
    #[track_caller]
    pub fn split_sized<const AXIS: isize, A: Dim, B: Dim>(
        &self,
        first: Size<A>,
        second: Size<B>,
    ) -> Pair<S, AXIS, A, B, T>
    where
        S: At<AXIS>,
    {
        let [first, second] = shape_error::each(self.raw.split(AXIS, first.get(), second.get()));
        (Tensor::checked(first), Tensor::checked(second))
    }

    /// Cuts an axis into `N` equal parts.
    #[track_caller]
    pub fn chunk<const AXIS: isize, const N: usize>(&self) -> [Tensor<Chunk<S, AXIS, N>, T>; N]
    where
        S: At<AXIS>,
    {
        const { check::require([check::chunk(DimAt::<S, AXIS>::SIZE, N)]) };
        let chunks = shape_error::report(self.raw.chunks(AXIS, N));
        let chunk = |index: usize| chunks.map(|(axis, len)| self.node().fixed_narrow(axis, index * len, len));
        std::array::from_fn(|index| chunk(index).map_or_else(Tensor::stand_in, Tensor::wrap))
    }

    /// `[.., length, width] -> [.., H, length, width / H]`
    #[track_caller]
    pub fn split_heads<H: Dim>(&self) -> Tensor<<S as SplitHeads<H>>::Out, T>
    where
        S: SplitHeads<H>,
    {
        const {
            check::require([
                check::constant("split_heads", H::AXIS),
                check::heads(S::AXES.before(0).size, H::SIZE),
            ])
        };
        self.split_heads_sized(Size::<H>::constant())
    }

    /// [`split_heads`](Self::split_heads) into a run-time number.
    #[track_caller]
    pub fn split_heads_sized<H: Dim>(&self, heads: Size<H>) -> Tensor<<S as SplitHeads<H>>::Out, T>
    where
        S: SplitHeads<H>,
    {
        Tensor::checked(self.raw.split_heads(heads.get()))
    }
}
