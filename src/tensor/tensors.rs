//! Arrangements of tensors, which the functions of whole graphs take and give.

use super::Tensor;
use super::raw::Raw;
use crate::graph::Node;
use crate::ir::Element;
use crate::shape::{Concat, Shape};

/// A tensor, or references, tuples, arrays and vectors of them, nested in any way.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a tensor nor a tuple, array or vector of tensors"
)]
pub trait Tensors {
    /// The same without the references.
    type Owned: Tensors<Owned = Self::Owned>;
    /// The same with the axes `P` in front of each tensor's own.
    #[doc(hidden)]
    type Prefixed<P: Shape>: Tensors<Owned = Self::Prefixed<P>>;
    #[doc(hidden)]
    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned;
    /// With the next of `nodes` in the place of each tensor.
    #[doc(hidden)]
    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P>;
}

/// The tensors `X`, each with the axes `P` in front of its own.
pub type Prefixed<P, X> = <X as Tensors>::Prefixed<P>;

/// The arrangement of `template`, with `nodes` in place of its own, which have further axes in front.
pub(super) fn prefixed<P: Shape, X: Tensors>(template: &X, nodes: Vec<Node>) -> Prefixed<P, X> {
    template.prefixed(&mut Nodes::new(nodes))
}

/// Nodes that are to become tensors, in order.
pub struct Nodes(std::vec::IntoIter<Node>);

crate::opaque::debug_as_name!([] Nodes);

impl Nodes {
    pub(crate) fn new(nodes: Vec<Node>) -> Self {
        Self(nodes.into_iter())
    }

    pub(super) fn next<S: Shape, T: Element>(&mut self) -> Tensor<S, T> {
        Tensor::wrap(self.0.next().expect("there is a node for each tensor"))
    }

    pub(super) fn rest(self) -> Vec<Node> {
        self.0.collect()
    }
}

/// The same arrangement, with each node replaced by one of the same shape and type.
pub(crate) fn map_nodes<X: Tensors>(tensors: &X, mut change: impl FnMut(&Node) -> Node) -> X::Owned {
    tensors.map_raw(&mut |raw| raw.with_node(change(&raw.node)))
}

/// The arrangement of `template`, with `nodes` in place of its own.
pub(crate) fn filled<X: Tensors>(template: &X, nodes: impl IntoIterator<Item = Node>) -> X::Owned {
    let mut nodes = nodes.into_iter();
    map_nodes(template, |_| nodes.next().expect("there is a node for each tensor"))
}

pub(crate) fn for_each_node(tensors: &impl Tensors, mut visit: impl FnMut(&Node)) {
    map_nodes(tensors, |node| {
        visit(node);
        node.clone()
    });
}

pub(crate) fn nodes(tensors: &impl Tensors) -> Vec<Node> {
    let mut nodes = Vec::new();
    for_each_node(tensors, |node| nodes.push(node.clone()));
    nodes
}

impl<S: Shape, T: Element> Tensors for Tensor<S, T> {
    type Owned = Self;
    type Prefixed<P: Shape> = Tensor<Concat<P, S>, T>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self {
        Self::wrap(change(&self.raw).node)
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        nodes.next()
    }
}

/// No tensors, as the outputs of a [`scan`](crate::scan) that has only a carry.
#[diagnostic::do_not_recommend]
impl Tensors for () {
    type Owned = ();
    type Prefixed<P: Shape> = ();

    fn map_raw(&self, _: &mut dyn FnMut(&Raw) -> Raw) {}

    fn prefixed<P: Shape>(&self, _: &mut Nodes) {}
}

impl<X: Tensors + ?Sized> Tensors for &X {
    type Owned = X::Owned;
    type Prefixed<P: Shape> = X::Prefixed<P>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> X::Owned {
        X::map_raw(self, change)
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        X::prefixed(self, nodes)
    }
}

impl<X: Tensors, const N: usize> Tensors for [X; N] {
    type Owned = [X::Owned; N];
    type Prefixed<P: Shape> = [X::Prefixed<P>; N];

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self.each_ref().map(|item| item.map_raw(change))
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        self.each_ref().map(|item| item.prefixed(nodes))
    }
}

impl<X: Tensors> Tensors for [X] {
    type Owned = Vec<X::Owned>;
    type Prefixed<P: Shape> = Vec<X::Prefixed<P>>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self.iter().map(|item| item.map_raw(change)).collect()
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        self.iter().map(|item| item.prefixed(nodes)).collect()
    }
}

impl<X: Tensors> Tensors for Vec<X> {
    type Owned = Vec<X::Owned>;
    type Prefixed<P: Shape> = Vec<X::Prefixed<P>>;

    fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
        self[..].map_raw(change)
    }

    fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
        self[..].prefixed(nodes)
    }
}

/// Calls `$implement!` for tuples of up to twelve, with `position Type` for each item.
macro_rules! for_each_tuple {
    ($implement:ident) => {
        $crate::tensor::tensors::for_each_tuple!($implement [] 0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H 8 I 9 J 10 K 11 L);
    };
    ($implement:ident [$($done:tt)*]) => {};
    ($implement:ident [$($done:tt)*] $position:tt $type:ident $($rest:tt)*) => {
        $implement!($($done)* $position $type);
        $crate::tensor::tensors::for_each_tuple!($implement [$($done)* $position $type] $($rest)*);
    };
}
pub(crate) use for_each_tuple;

macro_rules! tuple_of_tensors {
    ($($position:tt $type:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($type: Tensors),*> Tensors for ($($type,)*) {
            type Owned = ($($type::Owned,)*);
            type Prefixed<P: Shape> = ($($type::Prefixed<P>,)*);

            fn map_raw(&self, change: &mut dyn FnMut(&Raw) -> Raw) -> Self::Owned {
                ($(self.$position.map_raw(change),)*)
            }

            fn prefixed<P: Shape>(&self, nodes: &mut Nodes) -> Self::Prefixed<P> {
                ($(self.$position.prefixed(nodes),)*)
            }
        }
    };
}
for_each_tuple!(tuple_of_tensors);
