//! Values that are written part by part: concatenations, and the gradients of views.

use super::Lowering;
use super::order::{dense_in_order, memory_order};
use crate::compile::value::{Kind, Part};
use crate::ir::plan::Access;
use crate::ir::{Instr, Layout, Scalar, View};

/// An `Op::ViewAdjoint`.
#[derive(Clone)]
pub(super) struct Adjoint {
    source: Access,
    view: View,
    slot: Option<u32>,
}

impl Lowering {
    /// The memory of the next value, in the order of its `sources`.
    fn next_value<'a>(&self, shape: &[usize], sources: impl IntoIterator<Item = &'a Access>) -> Access {
        let order =
            self.order_after(sources.into_iter().filter(|source| source.layout.rank() == shape.len()));
        let layout = order.map_or_else(|| Layout::dense(shape), |order| dense_in_order(shape, &order));
        Access::dense(self.next_buffer(), shape).with_layout(layout)
    }

    /// Pushes the value that `next_value` has promised.
    fn assemble(&mut self, whole: Access, mut parts: Vec<Part>, instr: &Instr) -> Access {
        assert_eq!(whole.buffer, self.next_buffer());
        let order = memory_order(&whole.layout);
        if !order.is_sorted() {
            self.reordered.insert(whole.buffer);
            for access in parts.iter_mut().flat_map(|part| [&mut part.source, &mut part.destination]) {
                access.layout = access.layout.permuted(&order);
            }
        }
        self.push(Kind::Assembled(parts), &instr.shape, instr.dtype);
        whole
    }

    pub(super) fn concat(&mut self, pieces: &[Access], axis: usize, instr: &Instr) -> Access {
        if let Some(whole) = side_by_side(pieces, axis, &instr.shape) {
            return whole;
        }
        let whole = self.next_value(&instr.shape, pieces);
        let mut rest = whole.clone();
        let mut parts = Vec::new();
        for source in pieces.iter().filter(|piece| piece.layout.len() > 0) {
            rest.layout.shape = source.layout.shape.clone();
            parts.push(Part { source: source.clone(), destination: rest.clone(), add: false });
            rest.layout.offset += rest.layout.shape[axis] as isize * rest.layout.strides[axis];
        }
        self.assemble(whole, parts, instr)
    }

    pub(super) fn view_adjoint(&mut self, source: &Access, view: &View, instr: &Instr) -> Access {
        let adjoint = Adjoint { source: source.clone(), view: view.clone(), slot: instr.slot };
        let zeros = self.filled(Scalar::Int(0), &instr.shape, instr.dtype);
        let whole = self.next_value(&instr.shape, [source]);
        let mut parts = vec![Part { source: zeros, destination: whole.clone(), add: false }];
        parts.extend(self.parts_of(&adjoint, &whole, false));
        self.adjoints.insert(whole.clone(), adjoint);
        self.assemble(whole, parts, instr)
    }

    pub(super) fn add_n(&mut self, terms: &[Access], instr: &Instr) -> Access {
        let zeros = self.filled(Scalar::Int(0), &instr.shape, instr.dtype);
        let whole = self.next_value(&instr.shape, terms);
        let mut parts = vec![Part { source: zeros, destination: whole.clone(), add: false }];
        for term in terms {
            match self.adjoints.get(term).cloned() {
                Some(adjoint) => parts.extend(self.parts_of(&adjoint, &whole, true)),
                None => parts.push(Part { source: term.clone(), destination: whole.clone(), add: true }),
            }
        }
        self.assemble(whole, parts, instr)
    }

    /// What puts the elements of `adjoint` in their places in `whole`.
    fn parts_of(&mut self, adjoint: &Adjoint, whole: &Access, add: bool) -> Vec<Part> {
        let Adjoint { source, view, slot } = adjoint;
        let destination = self.view(whole, view, &source.layout.shape, *slot);
        if !matches!(view, View::Unfold { .. }) {
            return vec![Part { source: source.clone(), destination, add }];
        }
        // Windows overlap, but no two of them do at the same position inside them.
        let at = |access: &Access, position: usize| {
            let mut layout = access.layout.leading(access.layout.rank() - 1);
            layout.offset += position as isize * access.layout.innermost().1;
            access.with_layout(layout)
        };
        let part = |position| Part {
            source: at(source, position),
            destination: at(&destination, position),
            add: true,
        };
        (0..source.layout.innermost().0).map(part).collect()
    }
}

/// The concatenation as a view, if each piece already lies where the one before it ends.
fn side_by_side(pieces: &[Access], axis: usize, shape: &[usize]) -> Option<Access> {
    let whole = pieces[0].with_layout(Layout { shape: shape.into(), ..pieces[0].layout.clone() });
    let mut rest = whole.layout.clone();
    for piece in pieces {
        rest.shape.clone_from(&piece.layout.shape);
        if piece.buffer != whole.buffer
            || !piece.shifts.is_empty()
            || piece.layout.coalesced() != rest.coalesced()
        {
            return None;
        }
        rest.offset += rest.shape[axis] as isize * rest.strides[axis];
    }
    Some(whole)
}
