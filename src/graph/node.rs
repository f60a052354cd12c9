//! An immutable handle on one op of the graph, and on its value once that is known.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use smallvec::SmallVec;

use super::custom::Attachment;
use super::scope;
use crate::backend::{Array, Device};
use crate::ir::{Arg, DType, Dims, Op, Strides, count};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

#[derive(Clone)]
pub(crate) struct Node(Arc<Inner>);

struct Inner {
    /// Grows with time, so it orders any graph topologically.
    id: u64,
    op: Op,
    arg: Option<Arg>,
    attachment: OnceLock<Box<Attachment>>,
    shape: Dims,
    dtype: DType,
    device: Option<Device>,
    /// Whether it was built from something that was being differentiated.
    built_tracked: bool,
    /// The open scopes that differentiate with respect to it.
    watchers: AtomicU32,
    state: Mutex<State>,
}

pub(crate) struct State {
    /// Emptied by evaluation, unless a gradient may yet need them.
    pub inputs: SmallVec<[Node; 3]>,
    pub(super) value: Value,
    /// Whether to keep its value when it is computed on the way to something else, however cheap it is.
    pub(super) worth_keeping: bool,
}

pub(super) enum Value {
    Pending,
    Ready(Box<Array>),
    /// Donated to a run that may overwrite it.
    Lent,
}

impl Node {
    /// # Panics
    /// If the inputs are on different devices.
    #[track_caller]
    pub fn new(op: Op, inputs: &[&Self], shape: &[usize], dtype: DType, arg: Option<Arg>) -> Self {
        let mut devices = inputs.iter().filter_map(|input| input.device());
        let device = devices.next();
        if let (Some(first), Some(other)) = (device, devices.find(|&other| Some(other) != device)) {
            panic!(
                "{}: its inputs are on different devices, {first} and {other}; move one with `to_device`",
                op.name()
            );
        }
        let tracked = op != Op::Detach && dtype.is_float() && inputs.iter().any(|input| input.is_tracked());
        let state = State {
            inputs: inputs.iter().map(|&input| input.clone()).collect(),
            value: Value::Pending,
            worth_keeping: false,
        };
        Self::from_parts(op, arg, shape, dtype, device, tracked, state)
    }

    fn from_parts(
        op: Op,
        arg: Option<Arg>,
        shape: &[usize],
        dtype: DType,
        device: Option<Device>,
        built_tracked: bool,
        state: State,
    ) -> Self {
        let (id, shape, watchers) =
            (NEXT_ID.fetch_add(1, Relaxed), Dims::from_slice(shape), AtomicU32::new(0));
        Self(Arc::new(Inner {
            id,
            op,
            arg,
            attachment: OnceLock::new(),
            shape,
            dtype,
            device,
            built_tracked,
            watchers,
            state: Mutex::new(state),
        }))
    }

    fn leaf(value: Value, shape: &[usize], dtype: DType, device: Option<Device>) -> Self {
        let state = State { inputs: SmallVec::new(), value, worth_keeping: false };
        Self::from_parts(Op::Input(Strides::new()), None, shape, dtype, device, false, state)
    }

    pub fn from_array(array: Array, device: Option<Device>) -> Self {
        let (shape, dtype) = (array.layout().shape.clone(), array.dtype());
        Self::leaf(Value::Ready(Box::new(array)), &shape, dtype, device)
    }

    /// A node like this one that never has a value.
    pub fn placeholder(&self) -> Self {
        Self::leaf(Value::Pending, self.shape(), self.dtype(), self.device())
    }

    /// `op` of this node alone, with its shape and type.
    pub fn then(&self, op: Op) -> Self {
        Self::new(op, &[self], self.shape(), self.dtype(), None)
    }

    /// The same op on other inputs of the same shapes.
    pub fn rebuilt_on(&self, inputs: &[&Self]) -> Self {
        let node = Self::new(self.op().clone(), inputs, self.shape(), self.dtype(), self.arg());
        self.attachment().cloned().into_iter().fold(node, Self::with_attachment)
    }

    pub(super) fn with_attachment(self, attachment: Attachment) -> Self {
        self.0.attachment.get_or_init(|| Box::new(attachment));
        self
    }

    pub(super) fn attachment(&self) -> Option<&Attachment> {
        self.0.attachment.get().map(Box::as_ref)
    }

    pub fn kept_once_computed(self) -> Self {
        self.state().worth_keeping = true;
        self
    }

    /// No node built from now on has a lower id, and no existing one has this or a higher.
    pub fn fresh_id() -> u64 {
        NEXT_ID.fetch_add(1, Relaxed)
    }

    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub fn op(&self) -> &Op {
        &self.0.op
    }

    pub fn arg(&self) -> Option<Arg> {
        self.0.arg
    }

    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn rank(&self) -> usize {
        self.0.shape.len()
    }

    pub fn len(&self) -> usize {
        count(self.shape())
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// `None` if it is made from nothing, and so can be computed anywhere.
    pub fn device(&self) -> Option<Device> {
        self.0.device
    }

    /// Whether a gradient that is still to be built may pass through it.
    pub fn is_tracked(&self) -> bool {
        self.0.watchers.load(Relaxed) > 0 || self.needs_history()
    }

    pub(super) fn needs_history(&self) -> bool {
        self.0.built_tracked && self.id() > scope::oldest_open()
    }

    pub(super) fn watchers(&self) -> &AtomicU32 {
        &self.0.watchers
    }

    /// Whether there is another handle on it.
    pub fn is_shared(&self) -> bool {
        self.handles() > 1
    }

    pub(super) fn handles(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_evaluated(&self) -> bool {
        matches!(self.state().value, Value::Ready(_))
    }
}

/// A worklist, since a long chain would overflow the stack if each node dropped the next.
impl Drop for Inner {
    fn drop(&mut self) {
        let take_inputs = |inner: &mut Self| {
            std::mem::take(&mut inner.state.get_mut().unwrap_or_else(PoisonError::into_inner).inputs)
        };
        let mut orphans = take_inputs(self);
        while let Some(Node(orphan)) = orphans.pop() {
            if let Some(mut inner) = Arc::into_inner(orphan) {
                orphans.extend(take_inputs(&mut inner));
            }
        }
    }
}
