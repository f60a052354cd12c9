//! What a typed method does when its run-time check fails.
//!
//! That is a mistake in the program, so it panics at the user's line. But where sizes come from a file, it is bad
//! input. There, inside `attempt`, the method notes the first shape error and goes on with a stand-in, so nothing unwinds.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};

use super::Tensor;
use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{DType, Dims, Element};
use crate::shape::Shape;
use crate::shape::describe::Axes;

thread_local! {
    /// For each `attempt` that is running on this thread, its first shape error.
    static ATTEMPTS: RefCell<Vec<Option<Error>>> = const { RefCell::new(Vec::new()) };
}

/// The value, if there is one. Otherwise it panics, or inside `attempt` gives `None`.
#[track_caller]
pub(crate) fn report<T>(outcome: Result<T>) -> Option<T> {
    let error = match outcome {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    assert!(ATTEMPTS.with_borrow(|attempts| !attempts.is_empty()), "{error}");
    ATTEMPTS.with_borrow_mut(|attempts| {
        if let Some(first @ None) = attempts.last_mut() {
            *first = Some(error);
        }
    });
    None
}

/// The result of `work`, or its first shape error.
///
/// `work` may call a user's plugin or kernel, and a panic of that is an error too, in a program that can unwind.
pub(crate) fn attempt<R>(work: impl FnOnce() -> R) -> Result<R> {
    ATTEMPTS.with_borrow_mut(|attempts| attempts.push(None));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    if let Some(error) = ATTEMPTS.with_borrow_mut(Vec::pop).flatten() {
        return Err(error);
    }
    outcome.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => Error::model_failed(message),
        Err(payload) => Error::model_failed(payload.downcast_ref::<&str>().copied().unwrap_or("it panicked")),
    })
}

/// Zeros of the smallest sizes that fit `axes`.
fn stand_in(axes: &'static Axes, dtype: DType) -> Node {
    let sizes: Dims = (0..axes.listed().0).rev().map(|later| axes.before(later).size.unwrap_or(1)).collect();
    Node::constant(0.0, &sizes, dtype)
}

#[track_caller]
fn or_stand_in(node: Result<Node>, axes: &'static Axes, dtype: DType) -> Node {
    report(node).unwrap_or_else(|| stand_in(axes, dtype))
}

/// For an op with several results: each of them, or the error.
pub(crate) fn each<const N: usize>(nodes: Result<[Node; N]>) -> [Result<Node>; N] {
    match nodes {
        Ok(nodes) => nodes.map(Ok),
        Err(error) => std::array::from_fn(|_| Err(Error::custom(&error))),
    }
}

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The result of an op that has checked its inputs.
    #[track_caller]
    pub(crate) fn checked(node: Result<Node>) -> Self {
        Self::wrap(or_stand_in(node, S::AXES, T::DTYPE))
    }

    /// What an op goes on with once it has reported a shape error.
    pub(crate) fn stand_in() -> Self {
        Self::wrap(stand_in(S::AXES, T::DTYPE))
    }
}
