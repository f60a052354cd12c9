//! Ops that lengthen an axis, by padding or by repeating it.

use paste::paste;

use super::Tensor;
use crate::graph::Node;
use crate::ir::Element;
use crate::shape::{At, Const, Dim, DimAt, Prod, Shape, Size, Sum, With, check};

type Padded<S, const AXIS: isize, A, B> = With<S, AXIS, Sum<Sum<A, DimAt<S, AXIS>>, B>>;

macro_rules! paddings {
    ($size:ident: $($(#[$doc:meta])* $name:ident = $check:expr;)*) => { paste! {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<const AXIS: isize, const BEFORE: usize, const AFTER: usize>(&self) -> Tensor<Padded<S, AXIS, Const<BEFORE>, Const<AFTER>>, T>
        where
            S: At<AXIS>,
        {
            const {
                let $size = DimAt::<S, AXIS>::SIZE;
                check::require([$check])
            };
            self.[<$name _sized>]::<AXIS, _, _>(Size::constant(), Size::constant())
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") by run-time sizes.")]
        #[track_caller]
        pub fn [<$name _sized>]<const AXIS: isize, A: Dim, B: Dim>(&self, before: Size<A>, after: Size<B>) -> Tensor<Padded<S, AXIS, A, B>, T>
        where
            S: At<AXIS>,
        {
            Tensor::checked(self.raw.$name(AXIS, before.get(), after.get()))
        }
    )*}};
}

macro_rules! repeats {
    ($($(#[$doc:meta])* $name:ident -> $dim:ident = $is_interleaved:literal;)*) => { paste! {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<const AXIS: isize, const N: usize>(&self) -> Tensor<With<S, AXIS, $dim<DimAt<S, AXIS>, Const<N>>>, T>
        where
            S: At<AXIS>,
        {
            self.[<$name _sized>]::<AXIS, _>(Size::constant())
        }

        #[doc = concat!("[`", stringify!($name), "`](Self::", stringify!($name), ") a run-time number of times.")]
        #[track_caller]
        pub fn [<$name _sized>]<const AXIS: isize, N: Dim>(&self, times: Size<N>) -> Tensor<With<S, AXIS, $dim<DimAt<S, AXIS>, N>>, T>
        where
            S: At<AXIS>,
        {
            let axis = self.raw.axis(stringify!($name), AXIS);
            Tensor::checked(axis.map(|axis| self.node().repeat(axis, times.get(), $is_interleaved)))
        }
    )*}};
}

/// The copies are the outer factor, which is the order that a reshape must keep.
type Tiled<D, N> = Prod<N, D>;

impl<S: Shape, T: Element> Tensor<S, T> {
    /// Adds `BEFORE` and `AFTER` copies of `value` at the ends of an axis.
    #[track_caller]
    pub fn pad<const AXIS: isize, const BEFORE: usize, const AFTER: usize>(
        &self,
        value: T,
    ) -> Tensor<Padded<S, AXIS, Const<BEFORE>, Const<AFTER>>, T>
    where
        S: At<AXIS>,
    {
        self.pad_sized::<AXIS, _, _>(Size::constant(), Size::constant(), value)
    }

    /// [`pad`](Self::pad) by run-time sizes.
    #[track_caller]
    pub fn pad_sized<const AXIS: isize, A: Dim, B: Dim>(
        &self,
        before: Size<A>,
        after: Size<B>,
        value: T,
    ) -> Tensor<Padded<S, AXIS, A, B>, T>
    where
        S: At<AXIS>,
    {
        let value = Node::scalar(value.to_scalar(), &[], T::DTYPE);
        Tensor::checked(
            self.raw.axis("pad", AXIS).map(|axis| self.node().pad(axis, before.get(), after.get(), &value)),
        )
    }

    paddings! { size:
        /// Pads an axis with its mirror image, without the edge: `c b | a b c | b a`. It must be longer than the padding.
        pad_reflect = check::reflect(size, BEFORE, AFTER);
        /// Pads an axis with copies of its ends: `a a | a b c | c c`. PyTorch's mode `replicate`.
        pad_edge = check::not_empty("pad_edge", size);
    }

    repeats! {
        /// The whole of an axis `N` times: `a b c a b c`.
        repeat -> Tiled = false;
        /// Each element of an axis `N` times: `a a b b c c`.
        repeat_interleave -> Prod = true;
    }
}
