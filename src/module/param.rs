//! Trainable tensors.

use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::base::Provenance;
use super::precision::PrecisionNotes;
use super::setting::{Change, Setting};
use super::tie::{Handle, Ties};
use super::watch::Watchers;
use super::{Item, Module, NamedParam, Visitor, tracer};
use crate::backend::Device;
use crate::error::{Error, Result};
use crate::graph::{self, Node, Weights};
use crate::ir::{DType, Dims, Encoding, Float, Op};
use crate::shape::{Any, Shape};
use crate::tensor::{Tensor, TensorOf, raw};

/// The one place that a parameter's weights are kept in. The id of the node is their version.
pub(crate) struct Slot {
    pub id: u64,
    weights: Mutex<Node>,
    /// That of the weights. It is locked only while they are.
    encoding: Mutex<Option<Encoding>>,
    frozen: Setting,
    matrices: AtomicUsize,
    pub(super) ties: Ties,
    pub(super) provenance: Mutex<Provenance>,
    pub(super) precision_notes: Mutex<PrecisionNotes>,
    /// The gradients that are being taken of models that hold it.
    pub(super) watchers: Watchers,
}

/// A node that nothing else has, since gradients tell parameters apart by their nodes.
fn own_node(value: &Node) -> Node {
    value.then(Op::Detach).kept_once_computed()
}

impl Slot {
    fn new(Weights { node, encoding }: Weights, frozen: bool) -> Arc<Self> {
        Arc::new(Self {
            id: Node::fresh_id(),
            weights: Mutex::new(own_node(&node)),
            encoding: Mutex::new(encoding),
            frozen: Setting::new(frozen.into()),
            matrices: AtomicUsize::new(1),
            ties: Ties::default(),
            provenance: Mutex::default(),
            precision_notes: Mutex::default(),
            watchers: Watchers::default(),
        })
    }

    /// Another slot with the same weights.
    pub(super) fn copy(&self) -> Arc<Self> {
        let copy = Self::new(self.weights(), self.is_marked_frozen());
        copy.inherit_base(self);
        copy.set_matrices(self.matrices());
        *copy.precision_notes() = *self.precision_notes();
        copy
    }

    pub fn is_frozen(&self) -> bool {
        self.is_marked_frozen() || self.is_narrow()
    }

    /// Whether the weights are kept in less than f32.
    pub fn is_narrow(&self) -> bool {
        !matches!(self.lock().dtype(), DType::F32 | DType::F64)
    }

    /// How many matrices lie one below the other in the weights, as those of experts do.
    pub fn matrices(&self) -> usize {
        self.matrices.load(Relaxed)
    }

    pub fn set_matrices(&self, count: usize) {
        self.matrices.store(count, Relaxed);
    }

    /// That of its gradient and its optimizer's state.
    pub fn trained_dtype(&self) -> DType {
        if self.lock().dtype() == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub(super) fn is_marked_frozen(&self) -> bool {
        self.frozen.read(Change::Frozen) != 0
    }

    /// That of the weights, however they are kept.
    pub fn shape(&self) -> Dims {
        self.weights().shape()
    }

    fn encoding(&self) -> MutexGuard<'_, Option<Encoding>> {
        self.encoding.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The node that is kept, with its encoding.
    pub fn weights(&self) -> Weights {
        let node = self.lock();
        Weights { node: node.clone(), encoding: *self.encoding() }
    }

    /// For weights in another precision. Whoever only replaces the node keeps the encoding.
    pub fn set_weights(&self, weights: Weights) {
        let mut node = self.lock();
        *self.encoding() = weights.encoding;
        *node = weights.node;
    }

    /// In their own precision, and without a copy.
    pub fn take_weights_of(&self, other: &Self) {
        let Weights { node, encoding } = other.weights();
        self.set_weights(Weights { node: own_node(&node), encoding });
        self.inherit_base(other);
    }

    /// `value`, evaluated, in the precision and on the device of these weights.
    pub fn prepared(&self, value: &Node) -> Result<Node> {
        let Weights { node: old, encoding } = self.weights();
        self.placed(&match encoding {
            Some(encoding) => Weights::encode(value, encoding).node,
            None => value.cast(old.dtype()),
        })
    }

    /// The same for what is in their precision already.
    pub fn placed(&self, kept: &Node) -> Result<Node> {
        let new = own_node(kept);
        // Left pending, a running average would hold on to every value that went into it.
        graph::evaluate(&[&new])?;
        self.node().device().map_or(Ok(new.clone()), |device| raw::to_device(&new, device))
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.frozen.set(frozen.into());
    }

    pub fn lock(&self) -> MutexGuard<'_, Node> {
        self.weights.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The node that is kept. Users' graphs are built on [`read`](Self::read) instead.
    pub fn node(&self) -> Node {
        self.lock().clone()
    }

    /// The weights as a new alias, which belongs to the gradients and the traces that are open now. For one that
    /// opens later, it is a constant like any other tensor.
    pub fn read(self: &Arc<Self>) -> Weights {
        let weights = self.lock();
        let mut scopes = self.watchers.scopes_of(&weights);
        scopes.add(&tracer::open_scopes());
        let read = weights.alias_in(scopes);
        tracer::note_read(self, &read);
        Weights { node: read, encoding: *self.encoding() }
    }
}

/// The element types that a [`Param`] can have: `f32` and `f64`.
#[diagnostic::on_unimplemented(
    message = "a parameter holds `f32` or `f64`, not `{Self}`",
    note = "to keep frozen weights in fewer bits, call `set_precision` on the model"
)]
pub trait Trainable: Float + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for f32 {}
    impl Sealed for f64 {}
}

impl Trainable for f32 {}
impl Trainable for f64 {}

/// A trainable tensor of shape `S`, in f32 or f64.
///
/// A clone has weights of its own. [`tie`](Self::tie) makes a second handle on the same ones.
///
/// ```
/// # use shapewise::prelude::*;
/// let mut scale: Param<shape![], f64> = Param::from(Tensor::new(1.0));
/// let (_, grads) = value_and_grad(&scale, |scale| scale.tensor().square().cast::<f32>());
/// Sgd::new(1e-12).step(&mut scale, grads)?;
/// assert_eq!(scale.tensor().item()?, 1.0 - 2e-12);
/// # Ok::<(), Error>(())
/// ```
pub struct Param<S, T = f32> {
    handle: Handle,
    marker: PhantomData<fn() -> (S, T)>,
}

impl<S: Shape> Param<S> {
    /// A parameter that starts as `value`. `Param::from` also takes f64.
    pub fn new(value: Tensor<S>) -> Self {
        Self::from(value)
    }
}

impl<S: Shape, T: Trainable> From<Tensor<S, T>> for Param<S, T> {
    fn from(value: Tensor<S, T>) -> Self {
        Self::of_slot(Slot::new(Weights { node: value.raw.node, encoding: None }, false))
    }
}

impl<S: Shape, T: Trainable> Param<S, T> {
    pub(crate) fn of_slot(slot: Arc<Slot>) -> Self {
        Self { handle: Handle::new(slot), marker: PhantomData }
    }

    /// The same weights for code that is compiled once for all shapes.
    pub(crate) fn erased(&self) -> Param<Any> {
        self.handle.note_use();
        Param::of_slot(self.slot().clone())
    }

    /// The same parameter under other dims of the same sizes.
    pub(crate) fn retyped<R>(self) -> Param<R, T> {
        Param { handle: self.handle, marker: PhantomData }
    }

    pub(crate) fn slot(&self) -> &Arc<Slot> {
        self.handle.slot()
    }

    /// Whether it has been [frozen](Module::set_frozen), or is kept in less than [f32](Module::set_precision).
    pub fn is_frozen(&self) -> bool {
        self.slot().is_frozen()
    }

    /// The current weights. A later step does not change the tensor that this returns.
    #[track_caller]
    pub fn tensor(&self) -> Tensor<S, T> {
        let kept = self.kept();
        Tensor::wrap(if T::DTYPE == DType::F64 { kept.node } else { kept.decoded() })
    }

    /// The weights in the precision that they are kept in.
    pub(crate) fn kept(&self) -> Weights {
        self.handle.note_use();
        self.slot().read()
    }

    /// `[.., in]` times the transpose of these weights `[out, in]`, which are never widened as a whole.
    #[track_caller]
    pub(crate) fn project(&self, x: &Node) -> Node {
        self.kept().product(x, true)
    }

    /// The rows of these weights at `ids`. Only those are widened.
    #[track_caller]
    pub(crate) fn rows(&self, ids: &Node) -> Node {
        self.kept().rows(ids, std::panic::Location::caller())
    }

    /// Evaluates `value` and makes it the weights, on the device and in the precision that they were in.
    ///
    /// # Errors
    /// If `value` has other run-time sizes, if it is not known which clones this one is [tied](Self::tie) to, or as for
    /// [`Tensor::eval`].
    pub fn set(&mut self, value: &impl TensorOf<S, T>) -> Result<()> {
        let value = value.tensor();
        let shape = self.slot().shape();
        if shape[..] != *value.node().shape() {
            return Err(Error::shape(
                "set",
                format!("the parameter has the shape {shape:?}, the value {}", value.raw),
            ));
        }
        let new = self.slot().prepared(value.node())?;
        self.handle.join_neighbours()?;
        *self.slot().lock() = new;
        Ok(())
    }

    /// Another handle on the same weights. They are visited, differentiated and stepped as one.
    ///
    /// In a clone of a model they are tied too. Rust clones a model field by field, so the clones of two tied parts are
    /// the same thing as a clone of the pair: they are tied once they are used as one model, or one is [`set`](Self::set).
    /// One that is trained or loaded alone before that has weights of its own for good, and so has whatever
    /// [`Module::duplicate`] gives.
    pub fn tie(&self) -> Self {
        Self { handle: self.handle.shared(), marker: PhantomData }
    }
}

impl<S, T> Clone for Param<S, T> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.copy(), marker: PhantomData }
    }
}

#[diagnostic::do_not_recommend]
impl<S, T> Module for Param<S, T> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.item(Item::Param(self.handle.slot()));
    }
}

/// The shape only, so that printing a model evaluates nothing.
impl<S, T> fmt::Debug for Param<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param {:?}", self.handle.slot().shape())
    }
}

pub(super) fn move_all(named: &[NamedParam], device: Device) -> Result<()> {
    let nodes: Vec<Node> = named.iter().map(|named| named.slot.node()).collect();
    graph::evaluate(&nodes.iter().collect::<Vec<_>>())?;
    let moved = nodes.iter().map(|node| raw::to_device(node, device)).collect::<Result<Vec<_>>>()?;
    named.iter().zip(moved).for_each(|(named, node)| named.slot.keeping_base(|| *named.slot.lock() = node));
    Ok(())
}
