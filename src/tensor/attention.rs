//! Attention, and its options.

use std::marker::PhantomData;

use super::raw::{Documents, Options};
use super::{Rng, Tensor, shape_error};
use crate::ir::{Element, Float};
use crate::shape::compare::after;
use crate::shape::{Any, Attend, BiasOf, Dim, DocumentIds, DocumentsOf, LengthsOf, MaskOf, Shape, check};

/// Options for [`Tensor::attention_with`], which gives `softmax(cap(scale q k^T) + bias) v` over the keys that each of
/// `T` queries sees of `U`. The last query goes with the last key.
///
/// ```
/// # use shapewise::{AttentionOptions, prelude::*};
/// let q = Tensor::<shape![3, 4]>::zeros();
/// let v = Tensor::new([[1.0f32], [3.0], [7.0]]);
/// let options = AttentionOptions::new().causal().window(2);
/// assert_eq!(q.attention_with(&q, &v, &options).to_vec()?, [1.0, 2.0, 5.0]);
/// # Ok::<(), Error>(())
/// ```
///
/// Its type has the shapes of its mask, its bias, its lengths and its documents, which the compiler checks against the
/// scores'. Where one variable must hold options with and without them, use [`into_dyn`](Self::into_dyn).
///
/// Setting an option again replaces it, so add two biases, or join two masks, beforehand.
///
/// No `T x U` scores are held under any of them, except for the gradient of a bias, or with sinks beside a soft cap or dropout. Each new value of a number here compiles a plan.
pub struct AttentionOptions<Mask = (), Bias = (), Lengths = (), Ids = Any> {
    pub(crate) raw: Options,
    #[allow(clippy::type_complexity, reason = "it only lists the parameters")]
    shapes: PhantomData<fn() -> (Mask, Bias, Lengths, Ids)>,
}

crate::opaque::debug_as_name!([M, B, L, I] AttentionOptions<M, B, L, I>);

impl<M, B, L, I> Clone for AttentionOptions<M, B, L, I> {
    fn clone(&self) -> Self {
        Self::wrap(self.raw.clone())
    }
}

impl Default for AttentionOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl AttentionOptions {
    /// Those of plain [`attention`](Tensor::attention).
    pub fn new() -> Self {
        Self::wrap(Options::default())
    }
}

impl<M, B, L, I> AttentionOptions<M, B, L, I> {
    pub(crate) fn wrap(raw: Options) -> Self {
        Self { raw, shapes: PhantomData }
    }

    /// No query sees a key after its own.
    #[must_use]
    pub fn causal(self) -> Self {
        Self::wrap(Options { causal: true, ..self.raw })
    }

    /// A finite factor for the scores, in place of `1 / sqrt(width)`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self::wrap(Options { scale: Some(scale), ..self.raw })
    }

    /// A query sees only the keys that are less than `window` from its own. That must be at least 1.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self::wrap(Options { window: Some(window), ..self.raw })
    }

    /// Turns each scaled score into `cap * tanh(score / cap)`, for a finite `cap` above 0.
    #[must_use]
    pub fn soft_cap(self, cap: f64) -> Self {
        Self::wrap(Options { soft_cap: Some(cap), ..self.raw })
    }

    /// A query sees only the keys where `mask`, which broadcasts to `[.., T, U]`, is true.
    #[must_use]
    pub fn mask<S>(self, mask: &Tensor<S, bool>) -> AttentionOptions<S, B, L, I> {
        AttentionOptions::wrap(Options { mask: Some(mask.raw.clone()), ..self.raw })
    }

    /// Only the first so many keys count, and the last query goes with the last of those. `lengths` broadcasts to the
    /// leading axes, so for `[batch, heads, T, D]` it is `[batch, 1]`.
    #[must_use]
    pub fn lengths<S>(self, lengths: &Tensor<S, u32>) -> AttentionOptions<M, B, S, I> {
        AttentionOptions::wrap(Options { lengths: Some(lengths.raw.clone()), ..self.raw })
    }

    /// For sequences that attend to themselves both ways. The padding after their `lengths` gives zeros, and costs no work.
    /// It goes with neither [`causal`](Self::causal) nor a [`window`](Self::window).
    pub fn padded<S>(self, lengths: &Tensor<S, u32>) -> AttentionOptions<M, B, S, I> {
        Self::wrap(Options { is_padded: true, ..self.raw }).lengths(lengths)
    }

    /// For rows into which several documents are packed: a query sees only the keys that have its own id. For
    /// `[batch, heads, T, D]`, the `ids` are `[batch, T]`, and there must be `T` keys too.
    ///
    /// No mask is built, and the kernels skip the blocks of keys that belong to other documents. Other ids compile no new plan.
    ///
    /// Ids may be any numbers, in any order, but a document's tokens must be consecutive. If an id comes back later in its
    /// row, evaluating the result gives [`Error::SplitDocument`](crate::Error::SplitDocument).
    ///
    /// ```
    /// # use shapewise::{AttentionOptions, prelude::*};
    /// let q = Tensor::<shape![4, 8]>::zeros();
    /// let v = Tensor::new([[1.0f32], [3.0], [10.0], [20.0]]);
    /// let options = AttentionOptions::new().causal().documents(&Tensor::new([7u32, 7, 2, 2]));
    /// assert_eq!(q.attention_with(&q, &v, &options).to_vec()?, [1.0, 2.0, 10.0, 15.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "segment_ids", alias = "cu_seqlens", alias = "varlen")]
    #[must_use]
    #[track_caller]
    pub fn documents<S: DocumentIds>(self, ids: &Tensor<S, u32>) -> AttentionOptions<M, B, L, S::Mask> {
        let documents = shape_error::report(Documents::new(&ids.raw));
        AttentionOptions::wrap(Options { documents, ..self.raw })
    }

    /// Adds `bias`, which broadcasts to `[.., T, U]`, to the scores. It gets a gradient.
    #[must_use]
    pub fn bias<S, T: Float>(self, bias: &Tensor<S, T>) -> AttentionOptions<M, S, L, I> {
        AttentionOptions::wrap(Options { bias: Some(bias.raw.clone()), ..self.raw })
    }

    /// Attention sinks, as in gpt-oss: each head's softmax has one more score, whose value is zeros, so its weights sum to
    /// less than 1. `sinks` is `[heads]`, which is checked when the op is built, and gets a gradient.
    ///
    /// ```
    /// # use shapewise::{AttentionOptions, prelude::*};
    /// let q = Tensor::<shape![1, 3, 4]>::zeros();
    /// let v = Tensor::new([[[2.0f32], [4.0], [6.0]]]);
    /// let options = AttentionOptions::new().sinks(&Tensor::new([0.0f32]));
    /// let y = q.attention_with(&q, &v, &options).to_vec()?;
    /// assert!((y[0] - 12.0 / 4.0).abs() < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn sinks<H: Dim, T: Float>(self, sinks: &Tensor<crate::shape![H], T>) -> Self {
        Self::wrap(Options { sinks: Some(sinks.raw.clone()), ..self.raw })
    }

    /// Zeros this share of the softmax's weights, and scales up the rest. Which ones is drawn from `rng` now.
    /// It knows no training mode: leave it out in evaluation.
    #[must_use]
    pub fn dropout(self, rate: f64, rng: &mut Rng) -> Self {
        Self::wrap(Options { dropout: Some((rate, rng.key())), ..self.raw })
    }

    /// The same options under one type, whatever tensors they hold. Those are then checked when the op is built: their
    /// sizes, and that no named dim lies along another.
    pub fn into_dyn(self) -> AttentionOptions<Any, Any, Any> {
        AttentionOptions::wrap(self.raw)
    }
}

impl<S: Shape, T: Element> Tensor<S, T> {
    /// `softmax(q k^T / sqrt(D)) v` with these queries: `[.., T, D]`, `[.., U, D]`, `[.., U, E] -> [.., T, E]`.
    ///
    /// The axis before the length counts heads. Keys and values may have fewer, if they divide the queries': each then
    /// serves a run of query heads, and is not copied. Other leading axes broadcast. Apart from f64, neither this nor
    /// its gradient ever holds the `T x U` scores. PyTorch's `scaled_dot_product_attention` with `enable_gqa`.
    #[track_caller]
    pub fn attention<K: Shape, V: Shape>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        const { check::require([check::attention(S::AXES, K::AXES, V::AXES)]) };
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, &Options::default()))
    }

    /// [`attention`](Self::attention) in which no query sees a later key. The last query goes with the last key.
    #[track_caller]
    pub fn causal_attention<K: Shape, V: Shape>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        const { check::require([check::attention(S::AXES, K::AXES, V::AXES)]) };
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, &AttentionOptions::new().causal().raw))
    }

    /// [`attention`](Self::attention) to the keys where `mask`, which broadcasts to `[.., T, U]`, is true.
    ///
    /// A query that sees no key gets zeros. Hidden keys and values must still be finite.
    #[track_caller]
    pub fn masked_attention<K: Shape, V: Shape, M: Shape + MaskOf<S::Scores>>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        mask: &Tensor<M, bool>,
    ) -> Tensor<after!(M: MaskOf<S::Scores> => <S as Attend<K, V>>::Out), T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        const {
            check::require([
                check::attention(S::AXES, K::AXES, V::AXES),
                check::expands(M::AXES, S::Scores::AXES),
            ])
        };
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, &AttentionOptions::new().mask(mask).raw))
    }

    /// [`attention_with`](Self::attention_with) these options and a `bias`.
    #[track_caller]
    pub fn biased_attention<K: Shape, V: Shape, B: Shape + BiasOf<S::Scores>>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        bias: &Tensor<B, T>,
        options: &AttentionOptions<
            impl Shape + MaskOf<S::Scores>,
            impl Shape,
            impl Shape + LengthsOf<S::Leading>,
            impl Shape + DocumentsOf<S::Scores>,
        >,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        self.attention_with(keys, values, &options.clone().bias(bias))
    }

    /// [`attention`](Self::attention) with any [`AttentionOptions`].
    ///
    /// # Panics
    /// If an option is out of its range.
    #[track_caller]
    pub fn attention_with<K: Shape, V: Shape, M, B, L, I>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        options: &AttentionOptions<M, B, L, I>,
    ) -> Tensor<after!(M: MaskOf<S::Scores> => <S as Attend<K, V>>::Out), T>
    where
        M: Shape + MaskOf<S::Scores>,
        B: Shape + BiasOf<S::Scores>,
        L: Shape + LengthsOf<S::Leading>,
        I: Shape + DocumentsOf<S::Scores>,
        S: Attend<K, V>,
        T: Float,
    {
        const {
            check::require([
                check::attention(S::AXES, K::AXES, V::AXES),
                check::options(S::Scores::AXES, [M::AXES, B::AXES, L::AXES]),
                check::expands(I::AXES, S::Scores::AXES),
            ])
        };
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, &options.raw))
    }
}
