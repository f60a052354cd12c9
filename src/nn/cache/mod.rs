//! The keys and values of the positions that a decoder has seen.

mod model;
mod paged;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

pub use model::Cache;
pub(crate) use model::State;
pub(super) use paged::Keys;
use paged::Operands;
pub(crate) use paged::{LayerShape, PageMap};

use crate::error::{Error, Result};
use crate::graph::Node;
use crate::ir::{Attention, DType, Dims, PAGE, ProductTypes, Scalar};
use crate::shape::describe::Axis;
use crate::shape::{Attend, BiasOf, Shape, check};
use crate::tensor::raw::{self, Heads, Options, Raw};
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor, Tensor};

const OP: &str = "KvCache";
const NOT_SHARED: &str = "a layer without keys needs the cache of the layer whose keys it shares, after that layer and with its window";
/// Slots are numbered in u32.
const MAX_SLOTS: usize = 1 << 31;

/// The keys and values of one attention layer, for decoding a few positions at a time.
///
/// They lie in pages of 32 positions. The capacity is fixed and the length is a run-time argument, so a new position compiles
/// no plan. The pages are written in place, unless a clone still holds what they were.
#[derive(Clone)]
pub struct KvCache {
    pub(super) capacity: usize,
    pub(super) len: usize,
    /// The pages of keys and of values, once the first positions have told their shapes.
    pub(super) stores: Option<[Node; 2]>,
    /// The sizes of the first keys and values, and what their type said of their leading axes, from the last.
    sizes: Option<Dims>,
    leading: Vec<&'static Axis>,
    /// While it stands in for a cache in a step that is being compiled.
    pub(super) uses: Option<Arc<LengthUses>>,
    owner: Owner,
}

/// Who decides where a position's key goes. `tokens` are the `[batch, length]` of a session's pass.
#[derive(Clone)]
enum Owner {
    /// Each of its sequences has a run of pages, and all have one length.
    Itself,
    /// Nobody yet: a session is learning the shapes of its model's layers.
    Probe {
        tokens: [usize; 2],
        shape: Option<LayerShape>,
    },
    Session {
        tokens: [usize; 2],
        shape: LayerShape,
        map: PageMap,
        is_written: bool,
    },
}

/// What has been done with the length of a cache.
#[derive(Default)]
pub(super) struct LengthUses {
    /// Those that have it as their run-time argument, each with the length at that time.
    nodes: Mutex<Vec<(Node, usize)>>,
    /// Whether it has been given out as a plain number, which no replay could change.
    pub was_read: AtomicBool,
}

impl LengthUses {
    pub fn take_nodes(&self) -> Vec<(Node, usize)> {
        std::mem::take(&mut self.nodes.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl KvCache {
    /// With room for `capacity` positions.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            len: 0,
            stores: None,
            sizes: None,
            leading: Vec::new(),
            uses: None,
            owner: Owner::Itself,
        }
    }

    /// One layer's part of a session's pass.
    pub(crate) fn in_session(tokens: [usize; 2], shape: LayerShape, stores: [Node; 2], map: PageMap) -> Self {
        let capacity = map.table.shape()[1] * PAGE;
        let owner = Owner::Session { tokens, shape, map, is_written: false };
        Self { stores: Some(stores), owner, ..Self::new(capacity) }
    }

    /// What its layer has told a probe.
    pub(crate) fn probed_shape(&self) -> Option<LayerShape> {
        if let Owner::Probe { shape, .. } = self.owner { shape } else { None }
    }

    pub(crate) fn into_stores(self) -> Option<[Node; 2]> {
        self.stores
    }

    /// The keys that a sequence has room for. A bias must be for so many.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The positions that it holds. In a [`DecodeStep`](super::DecodeStep), use [`position`](Self::position).
    ///
    /// # Panics
    /// In a session, whose sequences differ in length. Use the model's [`Positions`](super::Positions) there.
    #[track_caller]
    pub fn len(&self) -> usize {
        self.require_one_length();
        if let Some(uses) = &self.uses {
            uses.was_read.store(true, Relaxed);
        }
        self.len
    }

    /// The position that comes next, which is its length, as a tensor.
    ///
    /// # Panics
    /// As for [`len`](Self::len).
    #[track_caller]
    pub fn position(&self) -> Tensor<(), u32> {
        self.require_one_length();
        Tensor::wrap(self.noted(Node::scalar(Scalar::Int(self.len as i128), &[], DType::U32)))
    }

    #[track_caller]
    fn require_one_length(&self) {
        if !matches!(self.owner, Owner::Itself) {
            shape_error::report::<()>(raw::fail(
                OP,
                "in a session it has no one length; use the model's `Positions`",
            ));
        }
    }

    /// For a node whose run-time argument is the length.
    fn noted(&self, node: Node) -> Node {
        if let Some(uses) = &self.uses {
            uses.nodes.lock().unwrap_or_else(PoisonError::into_inner).push((node.clone(), self.len));
        }
        node
    }

    /// Its length with `more` positions.
    pub(super) fn length_with(&self, more: usize) -> Result<usize> {
        let len = self.len + more;
        if len > self.capacity { Err(Error::cache_full(len, self.capacity)) } else { Ok(len) }
    }

    /// Whether it holds none.
    ///
    /// # Panics
    /// As for [`len`](Self::len).
    #[track_caller]
    pub fn is_empty(&self) -> bool {
        self.require_one_length();
        self.len == 0
    }

    /// Adds the keys and values, and gives the queries' [`causal_attention`](Tensor::causal_attention) to all so far.
    ///
    /// # Panics
    /// If they exceed the capacity, or their other sizes and names are not those of the earlier ones.
    #[track_caller]
    pub fn attend<Q, K: Shape, V: Shape>(
        &mut self,
        queries: &Tensor<Q>,
        keys: &Tensor<K>,
        values: &Tensor<V>,
    ) -> Tensor<<Q as Attend<K, V>>::Out>
    where
        Q: Shape + Attend<K, V>,
    {
        const { check::require([check::attention(Q::AXES, K::AXES, V::AXES)]) };
        Tensor::checked(self.attend_raw(
            &queries.raw,
            [&keys.raw, &values.raw],
            &Options::default(),
            Keys::New,
        ))
    }

    /// The same with a scale, a window, a soft cap, sinks, or a bias for as many keys as its capacity. It is causal whatever the options say.
    ///
    /// # Panics
    /// As [`attend`](Self::attend), or if the options have dropout. A mask or lengths fail the build, or in untyped options panic too.
    #[track_caller]
    pub fn attend_with<Q, K: Shape, V: Shape, M: Shape, B, L: Shape>(
        &mut self,
        queries: &Tensor<Q>,
        keys: &Tensor<K>,
        values: &Tensor<V>,
        options: &AttentionOptions<M, B, L>,
    ) -> Tensor<<Q as Attend<K, V>>::Out>
    where
        B: Shape + BiasOf<Q::ScoresFor<B::Last>>,
        Q: Shape + Attend<K, V>,
    {
        const {
            let scores = Q::ScoresFor::<B::Last>::AXES;
            check::require([
                check::attention(Q::AXES, K::AXES, V::AXES),
                check::expands(B::AXES, scores),
                check::unless(
                    M::AXES.listed().0 + L::AXES.listed().0 == 0,
                    "a `KvCache` takes no mask or lengths",
                    &[],
                ),
            ])
        };
        Tensor::checked(self.attend_raw(&queries.raw, [&keys.raw, &values.raw], &options.raw, Keys::New))
    }

    /// For a layer with the input `x`, which still has the names that its untyped heads have lost.
    #[track_caller]
    pub(super) fn attend_for(
        &mut self,
        x: &Raw,
        [q, k, v]: [&DynTensor; 3],
        options: &Options,
        keys: Keys,
    ) -> Result<Node> {
        self.check_names(x)?;
        self.attend_raw(&q.raw, [&k.raw, &v.raw], options, keys)
    }

    /// Fails if the axes before the length have other names than in the first tensor that had any.
    fn check_names(&mut self, x: &Raw) -> Result<()> {
        let leading = x.axes().into_iter().skip(2);
        if !leading.clone().any(Axis::is_named) {
            return Ok(());
        }
        if self.leading.is_empty() {
            self.leading = leading.collect();
        }
        x.lines_up(OP, &[&[&Axis::DYN; 2], &self.leading[..]].concat())
    }

    #[track_caller]
    fn attend_raw(&mut self, queries: &Raw, news: [&Raw; 2], options: &Options, keys: Keys) -> Result<Node> {
        let heads = Heads::of(queries, news[0], news[1])?;
        if options.mask.is_some() || options.lengths.is_some() || options.dropout.is_some() {
            return raw::fail(OP, "it takes no mask, lengths or dropout");
        }
        if options.documents.is_some() {
            return raw::fail(OP, "it takes no documents: each row of a cache is one sequence");
        }
        let mut axes = queries.axes_of_scores(news[0]);
        // A bias is for all the keys that there is room for, and so has a dim of its own.
        axes[0] = &Axis::DYN;
        options.line_up(&axes)?;
        let scores = heads.scores(queries.size(OP, -2)?, self.capacity);
        let mut bias = None;
        if let Some(given) = &options.bias {
            given.expands_to("attention's bias", &scores)?;
            bias = Some(given.node.cast(DType::F32).expand(&scores));
        }
        let mut sinks = None;
        if let Some(given) = &options.sinks {
            sinks = Some(heads.sinks(given)?.cast(DType::F32));
        }
        let options =
            options.applied_to(Attention::plain(queries.size(OP, -1)?, ProductTypes::of(DType::F32)))?;
        let operands = Operands::new(
            &heads,
            [&queries.node, &news[0].node, &news[1].node],
            bias.as_ref(),
            sinks,
            options,
        );
        let (own, is_shared) = (operands.layer_shape(), keys == Keys::Shared);
        match &mut self.owner {
            Owner::Itself if is_shared => self.attend_again(&operands),
            Owner::Itself => self.append(&operands, news),
            Owner::Probe { tokens, shape } if *shape == is_shared.then_some(own) => {
                operands.require_tokens(*tokens, keys)?;
                *shape = Some(own);
                Ok(operands.stand_in())
            }
            Owner::Session { tokens, shape, map, is_written }
                if *shape == own && *is_written == is_shared =>
            {
                operands.require_tokens(*tokens, keys)?;
                let stores = self.stores.as_mut().expect("a session gives it pages");
                if !is_shared {
                    operands.write(stores, map);
                }
                *is_written = true;
                Ok(operands.attend(stores, map))
            }
            _ if is_shared => raw::fail(OP, NOT_SHARED),
            _ => raw::fail(
                OP,
                "in a session, a layer attends through its cache once in a pass, with the same heads and window",
            ),
        }
    }

    /// For a cache that is its own owner.
    #[track_caller]
    fn append(&mut self, operands: &Operands, [keys, values]: [&Raw; 2]) -> Result<Node> {
        let len = self.length_with(keys.size(OP, -2)?)?;
        self.check_names(keys)?;
        if let Some(sizes) = self.sizes.as_ref().filter(|&sizes| *sizes != operands.sizes()) {
            let problem = format_args!(
                "it holds keys and values of the sizes {sizes:?}, which {keys} and {values} cannot continue"
            );
            return raw::fail(OP, problem);
        }
        let (sequences, pages) = (operands.sequences(), self.capacity.div_ceil(PAGE));
        if sequences.saturating_mul(pages) > MAX_SLOTS / PAGE {
            let problem = format_args!("it may have 2^31 positions, and not {sequences} x {}", self.capacity);
            return raw::fail(OP, problem);
        }
        let start = self.position();
        (self.len, self.sizes) = (len, Some(operands.sizes()));
        let map = operands.contiguous_map(pages, [start.node(), self.position().node()]);
        let shapes = operands.layer_shape().shapes(sequences * pages);
        let stores =
            self.stores.get_or_insert_with(|| shapes.map(|shape| Node::constant(0.0, &shape, DType::F32)));
        operands.write(stores, &map);
        Ok(operands.attend(stores, &map))
    }

    /// For a cache that is its own owner, and has just been given the keys of `operands`.
    #[track_caller]
    fn attend_again(&self, operands: &Operands) -> Result<Node> {
        let Some(stores) = self.stores.as_ref().filter(|_| self.sizes == Some(operands.sizes())) else {
            return raw::fail(OP, NOT_SHARED);
        };
        let len = self.position();
        Ok(operands.attend(stores, &operands.contiguous_map(self.capacity.div_ceil(PAGE), [len.node(); 2])))
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache of {} of {} positions", self.len, self.capacity)
    }
}
