//! Turns a reduction over any axes into reductions of rows and of columns, which is what loops have.

use smallvec::smallvec;

use super::order::joined;
use super::{Lowering, Operand};
use crate::compile::value::Kind;
use crate::ir::plan::{Access, Along};
use crate::ir::{Dims, Elementwise, Layout, Reduction, count};

/// Up to this many elements of an image are combined as the operands of a map. A loop's tasks would be tiny.
const FEW_TERMS: usize = 8;

impl Lowering {
    pub(super) fn reduce(
        &mut self,
        op: Reduction,
        axes: &[usize],
        operand: Operand,
        shape: &[usize],
    ) -> Access {
        let (source, is_reduced) = marked_axes(operand, axes);
        let result = match self.order_after([&source]) {
            Some(order) => {
                let source = self.permuted(&source, &order);
                let is_reduced: Vec<bool> = order.iter().map(|&axis| is_reduced[axis]).collect();
                let result = match self.term_by_term(op, &source, &is_reduced) {
                    Some(result) => result,
                    None => self.run_by_run(op, source, is_reduced),
                };
                self.restored(&result, &order)
            }
            None => self.run_by_run(op, source, is_reduced),
        };
        self.reshape(&result, shape)
    }

    /// Reduces one run of neighbouring axes after another. The largest comes first, and so leaves the least.
    fn run_by_run(&mut self, op: Reduction, mut source: Access, mut is_reduced: Vec<bool>) -> Access {
        loop {
            let mut shape = source.layout.shape.clone();
            let axes: Dims = (0..shape.len()).filter(|&axis| shape[axis] > 1).collect();
            let runs =
                axes.chunk_by(|&a, &b| is_reduced[a] == is_reduced[b]).filter(|run| is_reduced[run[0]]);
            let ranges = runs.map(|run| run[0]..run[run.len() - 1] + 1);
            let Some(run) = ranges.max_by_key(|run| count(&shape[run.clone()])) else { return source };
            let reduced = count(&shape[run.clone()]);
            let (along, cols) = match count(&shape[run.end..]) {
                1 => (Along::Row, reduced),
                inner => (Along::Column { segment: reduced }, inner),
            };
            shape[run.clone()].fill(1);
            is_reduced[run].fill(false);
            let dtype = self.dtype(&source);
            source = self.push(Kind::Reduce { op, along, cols, source }, &shape, dtype);
        }
    }

    fn term_by_term(&mut self, op: Reduction, source: &Access, is_reduced: &[bool]) -> Option<Access> {
        let axes = || source.layout.axes().zip(is_reduced);
        let only = |wanted: bool| {
            let axes = axes().map(|((size, stride), &is)| (if is == wanted { size } else { 1 }, stride));
            Layout::from_axes(axes, source.layout.offset)
        };
        let terms = only(true);
        let kept = only(false);
        if terms.len() > FEW_TERMS {
            return None;
        }
        let term = |at: usize| source.with_layout(Layout { offset: terms.address(at), ..kept.clone() });
        let combine = Some(Elementwise::Binary(op.combiner()));
        let dtype = self.dtype(source);
        Some((1..terms.len()).fold(term(0), |total, at| {
            self.push(Kind::Map(combine, smallvec![total, term(at)]), &kept.shape, dtype)
        }))
    }
}

/// The operand's access, and for each axis of that, whether it is a part of one of `axes`.
fn marked_axes(operand: Operand, axes: &[usize]) -> (Access, Vec<bool>) {
    let Operand { access, shape } = operand;
    let mut is_reduced = vec![false; shape.len()];
    axes.iter().for_each(|&axis| is_reduced[axis] = true);
    if operand.is_shaped() {
        return (access.clone(), is_reduced);
    }
    let parts = access.layout.split_into(shape).expect("`reshape` has split it");
    let marks = parts.iter().zip(is_reduced).flat_map(|(part, is)| std::iter::repeat_n(is, part.rank()));
    (access.with_layout(joined(&parts, access.layout.offset)), marks.collect())
}
