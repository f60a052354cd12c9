//! An immutable handle on one op of the graph, and on its value once that is known.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use smallvec::SmallVec;

use super::composite::Results;
use super::custom::Attachment;
use super::scope::Scopes;
use super::sources::Sources;
use crate::backend::{Array, Device};
use crate::ir::{Arg, DType, Dims, Elementwise, Op, Site, Strides, Type, TypeRef, Unary, count};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

#[derive(Clone)]
pub(crate) struct Node(Arc<Inner>);

struct Inner {
    /// Grows with time, so it orders any graph topologically.
    id: u64,
    op: Op,
    arg: Option<Arg>,
    attachment: OnceLock<Box<Attachment>>,
    /// The line that it was built for, if a tensor has been made of it.
    site: OnceLock<Site>,
    shape: Dims,
    dtype: DType,
    device: Option<Device>,
    /// Those whose variables it was built from.
    scopes: Scopes,
    state: Mutex<State>,
}

impl Inner {
    fn new(
        op: Op,
        inputs: &[&Node],
        arg: Option<Arg>,
        Type { shape, dtype }: Type,
        device: Option<Device>,
        scopes: Scopes,
    ) -> Self {
        let inputs = inputs.iter().map(|&input| input.clone()).collect();
        Self {
            id: Node::fresh_id(),
            op,
            arg,
            attachment: OnceLock::new(),
            site: OnceLock::new(),
            shape,
            dtype,
            device,
            scopes,
            state: Mutex::new(State { inputs, value: Value::Pending, worth_keeping: false }),
        }
    }
}

pub(crate) struct State {
    /// Emptied by evaluation, or if one of its scopes is open then, when the last of those closes.
    pub inputs: SmallVec<[Node; 3]>,
    pub(super) value: Value,
    /// Whether to keep its value when it is computed on the way to something else, however cheap it is.
    pub(super) worth_keeping: bool,
}

impl State {
    pub(super) fn sources(&self) -> Sources {
        if let Value::Ready(ready) = &self.value { ready.sources } else { Sources::NONE }
    }
}

pub(super) enum Value {
    Pending,
    Ready(Box<Ready>),
    /// Donated to a run that may overwrite it.
    Lent,
    /// Donated to a run that panicked.
    Lost,
}

pub(super) struct Ready {
    pub array: Array,
    pub sources: Sources,
}

/// A handle that does not keep a node alive.
pub(super) struct WeakNode(Weak<Inner>);

impl WeakNode {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn upgrade(&self) -> Option<Node> {
        self.0.upgrade().map(Node)
    }
}

impl Node {
    /// `op` of `inputs`, which decide its type.
    ///
    /// # Panics
    /// If the inputs do not fit the op, or are on different devices.
    #[track_caller]
    pub fn new(op: Op, inputs: &[&Self]) -> Self {
        Self::build(op, inputs, None, None)
    }

    /// The same for an op that takes a run-time argument.
    #[track_caller]
    pub fn with_argument(op: Op, inputs: &[&Self], arg: Arg) -> Self {
        Self::build(op, inputs, None, Some(arg))
    }

    /// The same for an op whose inputs leave its type open.
    #[track_caller]
    pub fn stated(op: Op, inputs: &[&Self], shape: &[usize], dtype: DType, arg: Option<Arg>) -> Self {
        Self::build(op, inputs, Some(TypeRef { shape, dtype }), arg)
    }

    /// One of the results of this tuple.
    pub fn output(&self, index: usize) -> Self {
        self.try_output(index).expect("the tuple has this result")
    }

    /// All those of a tuple. Any other node is its own.
    pub fn results(self) -> Results {
        if self.op().is_tuple() {
            (0..).map_while(|index| self.try_output(index)).collect()
        } else {
            [self].into()
        }
    }

    fn try_output(&self, index: usize) -> Option<Self> {
        let inputs = self.state().inputs.clone();
        let inputs: Vec<TypeRef> = inputs.iter().map(Self::type_ref).collect();
        let result = self.op().infer_output(index, &inputs).ok()?;
        Some(Self::stated(Op::Output(index), &[self], &result.shape, result.dtype, None))
    }

    #[track_caller]
    fn build(op: Op, inputs: &[&Self], stated: Option<TypeRef>, arg: Option<Arg>) -> Self {
        let types: SmallVec<[TypeRef; 4]> = inputs.iter().map(|input| input.type_ref()).collect();
        let result = match op.infer(&types, stated) {
            Ok(result) => result,
            Err(problem) => panic!("{} of {types:?}: {problem}", op.name()),
        };
        let mut devices = inputs.iter().filter_map(|input| input.device());
        let device = devices.next();
        if let (Some(first), Some(other)) = (device, devices.find(|&other| Some(other) != device)) {
            panic!(
                "{}: its inputs are on different devices, {first} and {other}; move one with `to_device`",
                op.name()
            );
        }
        let scopes = Scopes::of_all(inputs).passed_on(op != Op::Detach && result.dtype.is_float());
        Self(Arc::new(Inner::new(op, inputs, arg, result, device, scopes)))
    }

    fn leaf(shape: &[usize], dtype: DType, device: Option<Device>, scopes: Scopes) -> Self {
        let own = Type { shape: Dims::from_slice(shape), dtype };
        Self(Arc::new(Inner::new(Op::Input(Strides::new()), &[], None, own, device, scopes)))
    }

    fn with_value(self, array: Array) -> Self {
        self.state().value = Value::Ready(Box::new(Ready { array, sources: Sources::NONE }));
        self
    }

    pub fn from_array(array: Array, device: Option<Device>) -> Self {
        Self::leaf(&array.layout().shape, array.dtype(), device, Scopes::default()).with_value(array)
    }

    /// A value that `op` has computed outside the graph, from nodes of `scopes`. Those cannot see through it.
    pub fn cut_from(scopes: &Scopes, op: &'static str, array: Array, device: Option<Device>) -> Self {
        let scopes = scopes.clone().passed_on(array.dtype().is_float());
        if !scopes.any_is_open() {
            return Self::from_array(array, device);
        }
        let leaf = Self::leaf(&array.layout().shape, array.dtype(), device, scopes);
        leaf.with_value(array).with_attachment(Attachment::Cut(op))
    }

    /// A node like this one that never has a value.
    pub fn placeholder(&self) -> Self {
        self.placeholder_in(Scopes::default())
    }

    /// The same of any type, on no device.
    pub(super) fn placeholder_of(shape: &[usize], dtype: DType) -> Self {
        Self::leaf(shape, dtype, None, Scopes::default())
    }

    /// The same as a member of `scopes`.
    pub fn placeholder_in(&self, scopes: Scopes) -> Self {
        Self::leaf(self.shape(), self.dtype(), self.device(), scopes)
    }

    /// The same without the first axis.
    pub fn placeholder_for_row(&self) -> Self {
        Self::leaf(&self.shape()[1..], self.dtype(), self.device(), Scopes::default())
    }

    /// The same values under a new identity, which belongs to `scopes` as well as to this node's.
    pub fn alias_in(&self, mut scopes: Scopes) -> Self {
        scopes.add(self.scopes());
        let own = Type { shape: Dims::from_slice(self.shape()), dtype: self.dtype() };
        Self(Arc::new(Inner::new(Op::Alias, &[self], None, own, self.device(), scopes)))
    }

    /// What an alias stands for, until it has been evaluated.
    pub fn aliased(&self) -> Option<Self> {
        self.state().inputs.first().filter(|_| *self.op() == Op::Alias).cloned()
    }

    /// The value of a node that nothing else can reach. The node is lost until it gets one back.
    pub(super) fn take_value(&mut self) -> Option<Box<Ready>> {
        Arc::get_mut(&mut self.0)?;
        let value = &mut self.state().value;
        match std::mem::replace(value, Value::Lost) {
            Value::Ready(ready) => Some(ready),
            other => {
                *value = other;
                None
            }
        }
    }

    /// Makes this the handle on a new leaf of the same shape and type. If it was the only one, that takes no memory.
    pub(super) fn renew(&mut self, ready: Box<Ready>, device: Option<Device>) {
        let own = Type { shape: Dims::from_slice(self.shape()), dtype: self.dtype() };
        let leaf = Inner::new(Op::Input(Strides::new()), &[], None, own, device, Scopes::default());
        match Arc::get_mut(&mut self.0) {
            Some(inner) => *inner = leaf,
            None => self.0 = Arc::new(leaf),
        }
        self.state().value = Value::Ready(ready);
    }

    /// `op` of this node alone.
    pub fn then(&self, op: Op) -> Self {
        Self::new(op, &[self])
    }

    /// The same op on other inputs of the same shapes.
    pub fn rebuilt_on(&self, inputs: &[&Self]) -> Self {
        let node = Self::stated(self.op().clone(), inputs, self.shape(), self.dtype(), self.arg());
        node.note_site(self.site());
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

    pub fn site(&self) -> Option<Site> {
        self.0.site.get().copied()
    }

    /// The first line that it is given stays.
    pub fn note_site(&self, site: Option<Site>) {
        if let Some(site) = site {
            self.0.site.get_or_init(|| site);
        }
    }

    fn type_ref(&self) -> TypeRef<'_> {
        TypeRef { shape: self.shape(), dtype: self.dtype() }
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

    pub fn scopes(&self) -> &Scopes {
        &self.0.scopes
    }

    /// Whether its derivative by an input can be other than zero.
    pub(super) fn has_derivative(&self) -> bool {
        let is_flat =
            matches!(self.op(), Op::Detach | Op::Map(Elementwise::Unary(Unary::Floor | Unary::Round)));
        self.dtype().is_float() && !is_flat
    }

    pub(super) fn downgrade(&self) -> WeakNode {
        WeakNode(Arc::downgrade(&self.0))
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
