//! The keys and values of the positions that a decoder has seen.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

mod paged;

pub(crate) use paged::PageTable;
use paged::Paged;

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Attention, AttentionInputs, DType, ProductTypes, Scalar};
use crate::shape::describe::Axis;
use crate::shape::{Attend, BiasOf, Shape, check};
use crate::tensor::misfit;
use crate::tensor::raw::{self, Heads, Options, Raw};
use crate::{AttentionOptions, DynTensor, Tensor};

const OP: &str = "KvCache";

/// The keys and values of one attention layer, for decoding a few positions at a time.
///
/// Its capacity is fixed and its length is a run-time argument, so a new position compiles no plan. It is written
/// in place, unless a clone still holds what it was.
#[derive(Clone)]
pub struct KvCache {
    pub(super) capacity: usize,
    pub(super) len: usize,
    /// `[.., capacity, width]`, once the first positions have told their shapes.
    pub(super) stores: Option<[Node; 2]>,
    /// What the type of the first keys said of their leading axes, from the last.
    pub(super) leading: Vec<&'static Axis>,
    /// While it stands in for a cache in a step that is being compiled.
    pub(super) uses: Option<Arc<LengthUses>>,
    /// If it stands for the caches of sessions. It then holds nothing itself.
    paged: Option<Paged>,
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
        Self { capacity, len: 0, stores: None, leading: Vec::new(), uses: None, paged: None }
    }

    /// The positions that it holds. In a [`DecodeStep`](super::DecodeStep), use [`position`](Self::position).
    pub fn len(&self) -> usize {
        self.uses.iter().for_each(|uses| uses.was_read.store(true, Relaxed));
        self.len
    }

    /// The position that comes next, which is its length, as a tensor.
    #[track_caller]
    pub fn position(&self) -> Tensor<(), u32> {
        Tensor::wrap(self.noted(Node::scalar(Scalar::Int(self.len as i128), &[], DType::U32)))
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
        let fits = check::at_most(Some(len), Some(self.capacity), "# positions do not fit a capacity of #");
        raw::require(OP, fits).map(|()| len)
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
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
        Tensor::checked(self.attend_raw(&queries.raw, [&keys.raw, &values.raw], &Options::default()))
    }

    /// The same with a scale, a window, a soft cap, or a bias for as many keys as its capacity. It is causal whatever the options say.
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
        Tensor::checked(self.attend_raw(&queries.raw, [&keys.raw, &values.raw], &options.raw))
    }

    /// For a layer with the input `x`, which still has the names that its untyped heads have lost.
    #[track_caller]
    pub(super) fn attend_through(cache: Option<&mut Self>, x: &Raw, [q, k, v]: [&DynTensor; 3]) -> DynTensor {
        let Some(cache) = cache else { return q.causal_attention(k, v) };
        misfit::report(cache.check_names(x));
        cache.attend(q, k, v)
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
    fn attend_raw(&mut self, queries: &Raw, news: [&Raw; 2], options: &Options) -> Result<Node> {
        let heads = Heads::of(queries, news[0], news[1])?;
        if options.mask.is_some() || options.lengths.is_some() || options.dropout.is_some() {
            return raw::fail(OP, "it takes no mask, lengths or dropout");
        }
        let mut axes = queries.axes_of_scores(news[0]);
        // A bias is for all the keys that there is room for, and so has a dim of its own.
        axes[0] = &Axis::DYN;
        options.line_up(&axes)?;
        let bias = options.bias.as_ref();
        let plain = Attention::plain(queries.size(OP, -1)?, ProductTypes::of(DType::F32));
        let options = Attention { causal: true, ..options.applied_to(plain)? };
        let q = heads.split(&queries.node);
        if let Some(paged) = self.paged.as_ref().filter(|_| bias.is_none()) {
            let [k, v] = news.map(|new| heads.split(&new.node));
            return Ok(heads.joined(paged.attend([&q, &k, &v], options, &heads.batch())?));
        }
        let len = self.length_with(news[0].size(OP, -2)?)?;
        let scores = heads.scores(queries.size(OP, -2)?, self.capacity);
        bias.iter().try_for_each(|bias| bias.expands_to("attention's bias", &scores))?;
        let bias = bias.map(|bias| heads.split(&bias.node.cast(DType::F32)));
        self.check_names(news[0])?;
        let shapes = news.map(|new| new.node.resized(new.node.rank() - 2, self.capacity));
        let stores = self
            .stores
            .get_or_insert_with(|| shapes.each_ref().map(|shape| Node::constant(0.0, shape, DType::F32)));
        for ((store, shape), new) in stores.iter().zip(&shapes).zip(news) {
            if *store.shape() != shape[..] {
                return raw::fail(
                    OP,
                    format_args!("it holds {:?}, which {new} cannot continue", store.shape()),
                );
            }
        }
        let written = [0, 1].map(|at| stores[at].overwrite(stores[at].rank() - 2, self.len, &news[at].node));
        let written = written.map(|store| self.noted(store));
        self.len = len;
        let length = self.position().raw.node;
        let [k, v] = self.stores.insert(written).each_ref().map(|store| heads.split(store));
        let inputs = AttentionInputs {
            q: &q,
            k: &k,
            v: &v,
            mask: None,
            lengths: Some(&length),
            bias: bias.as_ref(),
            random_key: None,
        };
        Ok(heads.joined(Node::attention(inputs, options, &heads.batch())))
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache of {} of {} positions", self.len, self.capacity)
    }
}
