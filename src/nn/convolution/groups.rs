//! Whether a convolution's type names groups of channels.

use std::marker::PhantomData;

use crate::shape;
use crate::shape::{Dim, KernelWindow, One, Shape};

/// [`Groups`] or [`NoGroups`], for a [`ConvLayer`](super::ConvLayer) with the window `W`.
pub trait Grouping<W> {
    /// The number of groups.
    #[doc(hidden)]
    type Count: Dim;
    /// The first two axes of the weight, from `I` to `O` channels.
    #[doc(hidden)]
    type Filters<I: Dim, O: Dim>: Shape;
}

/// `G` groups of channels, each with filters of its own.
#[derive(Clone, Copy, Debug)]
pub struct Groups<G>(PhantomData<G>);

impl<W: KernelWindow, G: Dim> Grouping<W> for Groups<G> {
    type Count = G;
    type Filters<I: Dim, O: Dim> = W::Filters<I, O, G>;
}

/// Every filter sees all channels. The weight is `[O, I, kernel..]` even in code that is generic over the window.
#[derive(Clone, Copy, Debug)]
pub struct NoGroups;

impl<W> Grouping<W> for NoGroups {
    type Count = One;
    type Filters<I: Dim, O: Dim> = shape![O, I];
}
