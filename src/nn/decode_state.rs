//! What a decoder carries from one step to the next.

use super::{Cache, KvCache, State};
use crate::graph::Node;
use crate::ir::Element;
use crate::shape::Shape;
use crate::tensor::Tensor;
use crate::tensor::tensors::for_each_tuple;

/// What a [`DecodeStep`](super::DecodeStep) updates: a [`KvCache`], a [`Cache`] or a tensor, or options, tuples, arrays and vectors of
/// them, nested in any way.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is neither a `KvCache` nor a tensor, nor an option, tuple, array or vector of those"
)]
pub trait DecodeState: Clone {
    #[doc(hidden)]
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>);
}

pub(super) enum Part<'a> {
    Tensor(&'a mut Node),
    Cache(&'a mut KvCache),
    /// The number of items in an option or a vector.
    Count(usize),
}

pub struct PartVisitor<'a>(&'a mut dyn FnMut(Part));

crate::opaque::debug_as_name!([] PartVisitor<'_>);

pub(super) fn for_each_part(state: &mut impl DecodeState, mut visit: impl FnMut(Part)) {
    state.visit_parts(&mut PartVisitor(&mut visit));
}

/// Each tensor, and the keys and the values of each cache.
pub(super) fn for_each_node(state: &mut impl DecodeState, mut visit: impl FnMut(&mut Node)) {
    for_each_part(state, |part| match part {
        Part::Tensor(node) => visit(node),
        Part::Cache(cache) => cache.stores.iter_mut().flatten().for_each(&mut visit),
        Part::Count(_) => {}
    });
}

pub(super) fn for_each_cache(state: &mut impl DecodeState, mut visit: impl FnMut(&mut KvCache)) {
    for_each_part(state, |part| {
        if let Part::Cache(cache) = part {
            visit(cache);
        }
    });
}

impl DecodeState for KvCache {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit.0(Part::Cache(self));
    }
}

impl DecodeState for Cache {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        self.layers.visit_parts(visit);
        self.states.visit_parts(visit);
    }
}

#[doc(hidden)]
impl DecodeState for State {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit.0(Part::Tensor(&mut self.0));
    }
}

impl<S: Shape, T: Element> DecodeState for Tensor<S, T> {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit.0(Part::Tensor(&mut self.raw.node));
    }
}

fn visit_all(items: &mut [impl DecodeState], visit: &mut PartVisitor<'_>) {
    visit.0(Part::Count(items.len()));
    items.iter_mut().for_each(|item| item.visit_parts(visit));
}

impl<S: DecodeState> DecodeState for Option<S> {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit_all(self.as_mut_slice(), visit);
    }
}

impl<S: DecodeState> DecodeState for Vec<S> {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit_all(self, visit);
    }
}

impl<S: DecodeState, const N: usize> DecodeState for [S; N] {
    fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
        visit_all(self, visit);
    }
}

macro_rules! tuple_of_states {
    ($($position:tt $type:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$($type: DecodeState),*> DecodeState for ($($type,)*) {
            fn visit_parts(&mut self, visit: &mut PartVisitor<'_>) {
                $(self.$position.visit_parts(visit);)*
            }
        }
    };
}
for_each_tuple!(tuple_of_states);
