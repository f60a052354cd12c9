//! How many labels a loss is a mean over. A loss that ignores some, or weights them by class, notes its divisor here,
//! for a training loop that has to combine the losses of several batches.

use std::cell::RefCell;

use crate::graph::Node;

thread_local! {
    /// `None` unless `label_counts` is running on this thread.
    static COUNTS: RefCell<Option<Vec<Node>>> = const { RefCell::new(None) };
}

pub(super) fn note(count: &Node) {
    COUNTS.with_borrow_mut(|counts| counts.as_mut().map(|counts| counts.push(count.clone())));
}

/// What `build` returns, and the divisor of each loss that it builds with an ignored label or with class weights.
pub(crate) fn label_counts<R>(build: impl FnOnce() -> R) -> (R, Vec<Node>) {
    /// Puts back what an enclosing call has noted, after a panic too.
    struct Enclosing(Option<Vec<Node>>);

    impl Drop for Enclosing {
        fn drop(&mut self) {
            COUNTS.set(self.0.take());
        }
    }

    let _enclosing = Enclosing(COUNTS.replace(Some(Vec::new())));
    let built = build();
    (built, COUNTS.take().unwrap_or_default())
}
