//! The keys and values of the positions that a decoder has seen.

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Attention, AttentionInputs, DType, ProductTypes, Scalar};
use crate::shape::{Attend, Shape, check};
use crate::tensor::raw::{self, Raw};
use crate::{DynTensor, Tensor};

/// The keys and values of one attention layer, for decoding a few positions at a time.
///
/// Its capacity is fixed and its length is a run-time argument, so a new position compiles no plan. It is written
/// in place, unless a clone still holds what it was.
#[derive(Clone)]
pub struct KvCache {
    capacity: usize,
    len: usize,
    /// `[.., capacity, width]`, once the first positions have told their shapes.
    stores: Option<[Node; 2]>,
}

impl KvCache {
    /// With room for `capacity` positions.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, len: 0, stores: None }
    }

    /// The positions that it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds the keys and values, and gives the queries' [`causal_attention`](Tensor::causal_attention) to all so far.
    ///
    /// # Panics
    /// If they exceed the capacity, or their other sizes are not those of the earlier ones.
    #[track_caller]
    pub fn attend<Q, K: Shape, V: Shape>(
        &mut self,
        queries: &Tensor<Q>,
        keys: &Tensor<K>,
        values: &Tensor<V>,
    ) -> Tensor<<Q as Attend<K, V>>::Out>
    where
        Q: Attend<K, V>,
    {
        Tensor::checked(self.attend_raw(&queries.raw, [&keys.raw, &values.raw]))
    }

    #[track_caller]
    pub(super) fn attend_through(
        cache: Option<&mut Self>,
        q: &DynTensor,
        k: &DynTensor,
        v: &DynTensor,
    ) -> DynTensor {
        match cache {
            Some(cache) => cache.attend(q, k, v),
            None => q.causal_attention(k, v),
        }
    }

    #[track_caller]
    fn attend_raw(&mut self, queries: &Raw, news: [&Raw; 2]) -> Result<Node> {
        const OP: &str = "KvCache";
        let batch = queries.attention_batch(news[0], news[1])?;
        let len = self.len + news[0].size(OP, -2)?;
        raw::require(
            OP,
            check::at_most(Some(len), Some(self.capacity), "# positions do not fit a capacity of #"),
        )?;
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
        for (store, new) in stores.iter_mut().zip(news) {
            *store = store.overwrite(store.rank() - 2, self.len, &new.node);
        }
        self.len = len;
        let length = Node::scalar(Scalar::Int(len as i128), &[], DType::U32);
        let [k, v] = &*stores;
        let inputs = AttentionInputs {
            q: &queries.node,
            k,
            v,
            mask: None,
            lengths: Some(&length),
            bias: None,
            random_key: None,
        };
        let plain = Attention::plain(queries.size(OP, -1)?, ProductTypes::of(DType::F32));
        Ok(Node::attention(inputs, Attention { causal: true, ..plain }, &batch))
    }
}

impl std::fmt::Debug for KvCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "KvCache of {} of {} positions", self.len, self.capacity)
    }
}
