//! From the ids of packed documents to the bounds that attention's kernels take.

use crate::graph::Node;
use crate::ir::{DType, Requirement, Site};

impl Node {
    /// For these ids `[.., length]`, where each position's document starts and ends: u32 `[.., length, 2]`.
    ///
    /// Evaluating it is an error if equal ids of a row are not consecutive.
    #[track_caller]
    pub fn document_bounds(&self, site: Site) -> Self {
        let (last, len) = (self.rank() - 1, self.shape()[self.rank() - 1]);
        if self.len() == 0 {
            return Self::constant(0.0, &[self.shape(), &[2]].concat(), DType::U32);
        }
        let continues = repeats(self);
        // The sort is stable, so it lists the positions that begin a document first, and in order.
        let [is_later, positions] = continues.cast(DType::U32).sorted(last, false, len);
        let row_end = Self::constant(len as f64, &[], DType::U32);
        let starts = positions.only_where(&is_later.eq(0.0), &row_end).pad(last, 0, 1, &row_end);

        // A document ends where the next one starts.
        let next = continues.not().cast(DType::U32).cumsum(last);
        let [start, end] = [next.sub(1.0), next].map(|at| starts.gather(last, &at, site).unsqueeze(last + 1));
        Self::concat(&[&start, &end], last + 1).failing_if(
            &comes_back(self),
            Requirement::WholeDocuments,
            site,
        )
    }
}

/// Whether each element equals the one before it on the last axis.
fn repeats(x: &Node) -> Node {
    let last = x.rank() - 1;
    x.eq(x.delayed_by(last, 1, 0.0)).min(x.positions(last).gt(0.0))
}

/// In the order of the sorted ids, whether an id's previous use is not just before it.
#[track_caller]
fn comes_back(ids: &Node) -> Node {
    let last = ids.rank() - 1;
    let [sorted, positions] = ids.sorted(last, false, ids.shape()[last]);
    repeats(&sorted).min(positions.ne(positions.delayed_by(last, 1, 0.0).add(1.0)))
}
