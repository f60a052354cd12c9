//! The forward pass of every attention layer.

use std::marker::PhantomData;

use super::Part;
use crate::error::Result;
use crate::graph::Node;
use crate::nn::rotary::Angles;
use crate::nn::{Dropout, KvCache};
use crate::shape::describe::Axis;
use crate::shape::{Dim, Size, check};
use crate::tensor::raw::{self, Options, Raw};
use crate::tensor::shape_error;
use crate::{AttentionOptions, DynTensor};

/// The projections of the queries, the keys and the values.
#[derive(Clone, Debug)]
pub(super) enum Qkv<L> {
    Separate {
        query: L,
        key: L,
        value: L,
    },
    /// All three from one matmul, in that order.
    Fused(L),
}

/// The keys and values that an attention layer has made of another sequence, whose leading axes are `P`. They are
/// computed once, however often they are attended to, and so belong to the weights that the layer had then.
pub struct KeysAndValues<P> {
    pub(super) source: Source,
    leading: PhantomData<fn() -> P>,
}

crate::opaque::debug_as_name!([P] KeysAndValues<P>);

impl<P> Clone for KeysAndValues<P> {
    fn clone(&self) -> Self {
        Self::of(self.source.clone())
    }
}

impl<P> KeysAndValues<P> {
    pub(super) fn of(source: Source) -> Self {
        Self { source, leading: PhantomData }
    }

    /// The keys: `[.., kv_heads, length, head_dim]`.
    pub fn keys(&self) -> &DynTensor {
        &self.source.keys
    }

    /// The values, of the same shape.
    pub fn values(&self) -> &DynTensor {
        &self.source.values
    }
}

/// [`KeysAndValues`] without their type.
#[derive(Clone)]
pub(super) struct Source {
    /// Only the shape of the sequence, with the names of its dims.
    pub shape: Raw,
    keys: DynTensor,
    values: DynTensor,
    padding_mask: Option<DynTensor<bool>>,
}

/// The parts and the settings of an attention layer.
pub(super) struct AttentionPass<'a> {
    /// What errors call the layer.
    pub name: &'static str,
    pub qkv: Qkv<&'a dyn Part>,
    pub out: &'a dyn Part,
    pub heads: usize,
    /// What the layer's type says of the heads.
    pub heads_axis: &'static Axis,
    pub kv_heads: usize,
    pub query_norm: Option<&'a dyn Part>,
    pub key_norm: Option<&'a dyn Part>,
    pub dropout: Option<&'a Dropout>,
}

impl<'a> AttentionPass<'a> {
    /// With a key head for each query head, and neither norms nor dropout.
    pub fn plain<H: Dim>(
        name: &'static str,
        qkv: Qkv<&'a dyn Part>,
        out: &'a dyn Part,
        heads: Size<H>,
    ) -> Self {
        let (heads, heads_axis) = (heads.get(), H::AXIS);
        Self {
            name,
            qkv,
            out,
            heads,
            heads_axis,
            kv_heads: heads,
            query_norm: None,
            key_norm: None,
            dropout: None,
        }
    }

    /// Self-attention of `x`, `[.., length, features]`.
    #[track_caller]
    pub fn attend(
        &self,
        x: &Raw,
        rotation: Option<&Angles>,
        options: Options,
        cache: Option<&mut KvCache>,
    ) -> Result<Node> {
        x.axis(self.name, -2)?;
        let mut scores = self.axes_of_scores(x, x);
        if cache.is_some() {
            // A bias is then for all the keys that the cache has room for.
            scores[0] = &Axis::DYN;
        }
        options.line_up(&scores)?;
        if let Some(rotation) = rotation {
            rotation.check_names(x, -2)?;
        }

        let [q, k, v] = self.project(&DynTensor::wrap(x.node.clone()))?;
        let q = self.by_head(&q, self.heads, self.query_norm, rotation)?;
        let k = self.by_head(&k, self.kv_heads, self.key_norm, rotation)?;
        let v = self.by_head(&v, self.kv_heads, None, None)?;
        let attended = match cache {
            None => q.attention_with(&k, &v, &self.with_dropout(options)),
            Some(cache) => DynTensor::wrap(cache.attend_for(x, [&q, &k, &v], &options)?),
        };
        Ok(self.out.apply(&attended.merge_heads()).raw.node)
    }

    /// The keys and values of another sequence. `padding_mask` hides some of them from every query.
    #[track_caller]
    pub fn source(&self, source: &Raw, padding_mask: Option<DynTensor<bool>>) -> Source {
        let [keys, values] = shape_error::each(self.keys_and_values(source));
        Source {
            shape: source.with_node(source.node.placeholder()),
            keys: DynTensor::checked(keys),
            values: DynTensor::checked(values),
            padding_mask,
        }
    }

    /// Cross-attention from `x` to `source`.
    #[track_caller]
    pub fn attend_to(&self, x: &Raw, source: &Source, mut options: Options) -> Result<Node> {
        x.axis(self.name, -2)?;
        options.line_up(&self.axes_of_scores(x, &source.shape))?;
        if let Some(padding_mask) = &source.padding_mask {
            let mask = match options.mask {
                Some(own) => padding_mask & DynTensor::<bool>::wrap(own.node),
                None => padding_mask.clone(),
            };
            options.mask = Some(mask.raw);
        }
        let [query, ..] = self.separate()?;
        let q = query.apply(&DynTensor::wrap(x.node.clone()));
        let q = self.by_head(&q, self.heads, self.query_norm, None)?;
        let attended = q.attention_with(&source.keys, &source.values, &self.with_dropout(options));
        Ok(self.out.apply(&attended.merge_heads()).raw.node)
    }

    #[track_caller]
    fn keys_and_values(&self, source: &Raw) -> Result<[Node; 2]> {
        source.axis(self.name, -2)?;
        let [_, key, value] = self.separate()?;
        let source = DynTensor::wrap(source.node.clone());
        let keys = self.by_head(&key.apply(&source), self.kv_heads, self.key_norm, None)?;
        let values = self.by_head(&value.apply(&source), self.kv_heads, None, None)?;
        Ok([keys.raw.node, values.raw.node])
    }

    fn separate(&self) -> Result<[&'a dyn Part; 3]> {
        match self.qkv {
            Qkv::Separate { query, key, value } => Ok([query, key, value]),
            Qkv::Fused(_) => raw::fail(self.name, "a fused projection cannot attend to another sequence"),
        }
    }

    /// The queries, the keys and the values, each `[.., length, its heads * head_dim]`.
    #[track_caller]
    fn project(&self, x: &DynTensor) -> Result<[DynTensor; 3]> {
        let fused = match self.qkv {
            Qkv::Separate { query, key, value } => return Ok([query.apply(x), key.apply(x), value.apply(x)]),
            Qkv::Fused(qkv) => qkv.apply(x).raw,
        };
        let (last, head_dim) = fused.chunks(-1, self.heads + 2 * self.kv_heads)?;
        let (queries, keys) = (self.heads * head_dim, self.kv_heads * head_dim);
        let q = fused.node.fixed_narrow(last, 0, queries);
        let k = fused.node.fixed_narrow(last, queries, keys);
        let v = fused.node.fixed_narrow(last, queries + keys, keys);
        Ok([q, k, v].map(DynTensor::wrap))
    }

    /// `[.., length, heads * head_dim] -> [.., heads, length, head_dim]`. The norm and the rotation come before the
    /// transpose, so that they read the projection in the order in which it lies in memory.
    #[track_caller]
    fn by_head(
        &self,
        x: &DynTensor,
        heads: usize,
        norm: Option<&dyn Part>,
        rotation: Option<&Angles>,
    ) -> Result<DynTensor> {
        let (last, features) = (x.raw.axis(self.name, -1)?, x.raw.size(self.name, -1)?);
        x.raw.require(self.name, check::heads(Some(features), Some(heads)))?;
        let mut x = DynTensor::wrap(x.node().regroup(last..last + 1, &[heads, features / heads]));
        if let Some(norm) = norm {
            x = norm.apply(&x);
        }
        if let Some(rotation) = rotation {
            x = DynTensor::wrap(rotation.rotate(&x.raw, -3)?);
        }
        Ok(x.transpose::<-3, -2>())
    }

    /// What the types of two sequences say of the scores' axes, from the last. The untyped heads no longer know.
    fn axes_of_scores(&self, x: &Raw, source: &Raw) -> Vec<&'static Axis> {
        let mut axes = x.axes_of_scores(source);
        axes.insert(2, self.heads_axis);
        axes
    }

    /// With the layer's dropout, unless the call has its own.
    fn with_dropout(&self, mut options: Options) -> AttentionOptions {
        if options.dropout.is_none() {
            options.dropout = self.dropout.and_then(Dropout::draw);
        }
        AttentionOptions::wrap(options)
    }
}
