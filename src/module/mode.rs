//! Whether a layer is being trained.

use std::cell::Cell;
use std::thread::LocalKey;

use super::setting::{Change, Setting};
use super::{Item, Module, Visitor, for_each};

thread_local! {
    static IS_EVALUATING: Cell<bool> = const { Cell::new(false) };
}

/// A field for a layer that acts differently in training. [`Module::set_training`] sets it, and it starts as training.
#[derive(Debug, Default)]
pub struct Mode {
    evaluating: Setting,
}

impl Mode {
    /// Whether the layer is in training mode. None is while a language model decodes, or inside
    /// [`Lora::disabled`](crate::nn::Lora::disabled).
    pub fn is_training(&self) -> bool {
        !IS_EVALUATING.get() && self.evaluating.read(Change::Mode) == 0
    }

    pub(super) fn set(&self, training: bool) {
        self.evaluating.set((!training).into());
    }
}

impl Clone for Mode {
    fn clone(&self) -> Self {
        Self { evaluating: Setting::new((!self.is_training()).into()) }
    }
}

#[diagnostic::do_not_recommend]
impl Module for Mode {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Mode(self));
    }
}

/// Runs `work` in evaluation mode, and then gives each layer back the mode that it had.
pub(crate) fn evaluating<M: Module + ?Sized, R>(model: &mut M, work: impl FnOnce(&M) -> R) -> R {
    let mut modes = Vec::new();
    for_each(model, |_, item| {
        if let Item::Mode(mode) = item {
            modes.push(mode.is_training());
        }
    });
    model.set_training(false);
    let result = work(model);
    let mut modes = modes.into_iter();
    for_each(model, |_, item| {
        if let Item::Mode(mode) = item {
            mode.set(modes.next().unwrap_or(true));
        }
    });
    result
}

/// Builds a graph with every layer in evaluation mode, for a model that is shared and so cannot be switched.
pub(crate) fn as_if_evaluating<R>(build: impl FnOnce() -> R) -> R {
    with_flag(&IS_EVALUATING, build)
}

/// Runs `work` with this thread's `flag` set.
pub(super) fn with_flag<R>(flag: &'static LocalKey<Cell<bool>>, work: impl FnOnce() -> R) -> R {
    /// Also after a panic.
    struct Restore(&'static LocalKey<Cell<bool>>, bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    let _restore = Restore(flag, flag.replace(true));
    work()
}
