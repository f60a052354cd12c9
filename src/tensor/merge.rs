//! Merging axes into one: `flatten` and `merge_heads`.
//!
//! Each gives the simplest dim that it can. No trait can say "this, or else that" of a type, but looking up a method
//! can: it takes one of `Tensor`'s own if that applies, and otherwise the trait's.

use super::Tensor;
use super::raw::Raw;
use crate::ir::Element;
use crate::shape;
use crate::shape::{Any, Dim, Flat, Flattens, MergeHeads, Quot, Shape, Simplify};

impl<S: Flattens<Product: Simplify>, T: Element> Tensor<S, T> {
    /// Merges all axes after the first, and works out their product: `[N, 32, 13, 13] -> [N, 5408]`.
    ///
    /// Where one of them is generic or outside the table of sizes, this is [`MergeAxes::flatten`].
    #[track_caller]
    pub fn flatten<O: Dim>(&self) -> Tensor<S::With<O>, T>
    where
        S::Product: Simplify<Out = O>,
    {
        Tensor::checked(self.raw.flatten(1, O::AXIS))
    }
}

impl<P: Shape, H: Dim, L: Dim, D: Dim, T: Element> Tensor<shape![..P, H, L, Quot<D, H>], T> {
    /// Undoes [`split_heads`](Self::split_heads): `[.., H, length, D / H] -> [.., length, D]`.
    ///
    /// For heads of any other width, this is [`MergeAxes::merge_heads`].
    #[track_caller]
    pub fn merge_heads(&self) -> Tensor<shape![..P, L, D], T> {
        // A quotient that left a remainder does not come back to `D`.
        Tensor::checked(
            self.raw
                .merge_heads()
                .and_then(|node| Raw::fitted("merge_heads", node, <shape![..P, L, D]>::AXES)),
        )
    }
}

impl<T: Element> Tensor<Any, T> {
    /// `[.., heads, length, width] -> [.., length, heads * width]`
    #[track_caller]
    pub fn merge_heads(&self) -> Self {
        Self::checked(self.raw.merge_heads())
    }
}

/// Merging axes whose product stays a formula, which ops and layers take for its value. The prelude brings these in.
pub trait MergeAxes<S, T> {
    /// Merges all axes after the first: `[N, C, H, W] -> [N, Flat<C * H * W>]`.
    fn flatten(&self) -> Tensor<S::With<Flat<S::Product>>, T>
    where
        S: Flattens;

    /// `[.., heads, length, width] -> [.., length, heads * width]`
    fn merge_heads(&self) -> Tensor<<S as MergeHeads>::Out, T>
    where
        S: MergeHeads;
}

impl<S: Shape, T: Element> MergeAxes<S, T> for Tensor<S, T> {
    #[track_caller]
    fn flatten(&self) -> Tensor<S::With<Flat<S::Product>>, T>
    where
        S: Flattens,
    {
        Tensor::checked(self.raw.flatten(1, S::Product::AXIS))
    }

    #[track_caller]
    fn merge_heads(&self) -> Tensor<<S as MergeHeads>::Out, T>
    where
        S: MergeHeads,
    {
        Tensor::checked(self.raw.merge_heads())
    }
}
