//! The forward pass of every attention layer.

use std::marker::PhantomData;

use super::Part;
use crate::error::Result;
use crate::graph::Node;
use crate::nn::cache::Keys;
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
    /// The keys' projection gives the values too.
    WithoutValues {
        query: L,
        key: L,
    },
    /// The keys and the values are another layer's.
    OnlyQueries(L),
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
    pub value_norm: Option<&'a dyn Part>,
    /// Whether each head's queries are followed by a gate for its result.
    pub is_gated: bool,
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
            value_norm: None,
            is_gated: false,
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
        self.attend_sharing(x, rotation, options, cache, &mut None)
    }

    /// The same with the keys and values in `shared`, where a layer that has its own puts those first.
    #[track_caller]
    pub fn attend_sharing(
        &self,
        x: &Raw,
        rotation: Option<&Angles>,
        options: Options,
        cache: Option<&mut KvCache>,
        shared: &mut Option<Source>,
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

        let (q, own) = self.project(&DynTensor::wrap(x.node.clone()))?;
        let (q, gate) = self.queries(q, rotation)?;
        if let Some([k, v]) = &own {
            let keys = self.by_head(k, self.kv_heads, self.key_norm, rotation)?;
            let values = self.by_head(v, self.kv_heads, self.value_norm, None)?;
            *shared = Some(Source { shape: x.clone(), keys, values, padding_mask: None });
        }
        let Some(Source { keys, values, .. }) = shared else {
            return raw::fail(
                self.name,
                "it has no keys, so `forward_sharing` must give it those of an earlier layer",
            );
        };
        let whose = if own.is_some() { Keys::New } else { Keys::Shared };
        let attended = match cache {
            None => q.attention_with(keys, values, &self.with_dropout(options)),
            Some(cache) => DynTensor::wrap(cache.attend_for(x, [&q, keys, values], &options, whose)?),
        };
        Ok(self.output(&attended, gate))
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
        let (q, gate) = self.queries(q, None)?;
        let attended = q.attention_with(&source.keys, &source.values, &self.with_dropout(options));
        Ok(self.output(&attended, gate))
    }

    /// From their projection: the queries by head, and any gate as `[.., length, heads * head_dim]`.
    #[track_caller]
    fn queries(&self, mut q: DynTensor, rotation: Option<&Angles>) -> Result<(DynTensor, Option<DynTensor>)> {
        let mut gate = None;
        if self.is_gated {
            let (last, head_dim) = q.raw.chunks(-1, 2 * self.heads)?;
            let both = q.node().regroup(last..last + 1, &[self.heads, 2, head_dim]);
            let half =
                |side| both.fixed_narrow(last + 1, side, 1).regroup(last..last + 3, &[self.heads * head_dim]);
            (q, gate) = (DynTensor::wrap(half(0)), Some(DynTensor::wrap(half(1))));
        }
        Ok((self.by_head(&q, self.heads, self.query_norm, rotation)?, gate))
    }

    #[track_caller]
    fn output(&self, attended: &DynTensor, gate: Option<DynTensor>) -> Node {
        let mut merged = attended.merge_heads();
        if let Some(gate) = gate {
            merged = merged * gate.sigmoid();
        }
        self.out.apply(&merged).raw.node
    }

    #[track_caller]
    fn keys_and_values(&self, source: &Raw) -> Result<[Node; 2]> {
        source.axis(self.name, -2)?;
        let [_, key, value] = self.separate()?;
        let source = DynTensor::wrap(source.node.clone());
        let keys = self.by_head(&key.apply(&source), self.kv_heads, self.key_norm, None)?;
        let values = self.by_head(&value.apply(&source), self.kv_heads, self.value_norm, None)?;
        Ok([keys.raw.node, values.raw.node])
    }

    fn separate(&self) -> Result<[&'a dyn Part; 3]> {
        match self.qkv {
            Qkv::Separate { query, key, value } => Ok([query, key, value]),
            Qkv::Fused(_) => raw::fail(self.name, "a fused projection cannot attend to another sequence"),
            _ => raw::fail(
                self.name,
                "attending to another sequence takes projections of the keys and the values",
            ),
        }
    }

    /// The queries, and the keys and the values if it has its own, each `[.., length, its heads * head_dim]`.
    #[track_caller]
    fn project(&self, x: &DynTensor) -> Result<(DynTensor, Option<[DynTensor; 2]>)> {
        let fused = match self.qkv {
            Qkv::Separate { query, key, value } => {
                return Ok((query.apply(x), Some([key.apply(x), value.apply(x)])));
            }
            Qkv::WithoutValues { query, key } => {
                let (q, k) = (query.apply(x), key.apply(x));
                return Ok((q, Some([k.clone(), k])));
            }
            Qkv::OnlyQueries(query) => return Ok((query.apply(x), None)),
            Qkv::Fused(qkv) => qkv.apply(x).raw,
        };
        let (last, head_dim) = fused.chunks(-1, self.heads + 2 * self.kv_heads)?;
        let (queries, keys) = (self.heads * head_dim, self.kv_heads * head_dim);
        let q = fused.node.fixed_narrow(last, 0, queries);
        let k = fused.node.fixed_narrow(last, queries, keys);
        let v = fused.node.fixed_narrow(last, queries + keys, keys);
        Ok((DynTensor::wrap(q), Some([k, v].map(DynTensor::wrap))))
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
