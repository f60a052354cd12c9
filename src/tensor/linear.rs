//! Matrix products and attention.

use super::{AttentionOptions, Tensor};
use crate::ir::{Element, Float};
use crate::shape::{Attend, ExpandsTo, Matmul, Shape};

impl<S: Shape, T: Element> Tensor<S, T> {
    /// The matrix product: `[.., M, K] x [.., K, N] -> [.., M, N]`.
    ///
    /// Leading axes broadcast. A vector counts as a row on the left and as a column on the right.
    /// Unequal `K`s are a type error.
    ///
    /// ```
    /// # use shapewise::prelude::*;
    /// let x = Tensor::<shape![2, 3]>::ones();
    /// let w = Tensor::<shape![3, 4]>::ones();
    /// assert_eq!(x.matmul(&w).to_vec()?, [3.0; 8]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    /// If `K` is a run-time dim and its two sizes differ.
    #[track_caller]
    pub fn matmul<R>(&self, other: &Tensor<R, T>) -> Tensor<<S as Matmul<R>>::Out, T>
    where
        S: Matmul<R>,
        T: Float,
    {
        Tensor::checked(self.raw.matmul(&other.raw))
    }

    /// `softmax(q k^T / sqrt(D)) v` with these queries: `[.., T, D]`, `[.., U, D]`, `[.., U, E] -> [.., T, E]`.
    ///
    /// Leading axes broadcast, which is how query heads share a key head. Apart from f64, neither this nor its
    /// gradient ever holds the `T x U` scores. PyTorch's `scaled_dot_product_attention`.
    #[track_caller]
    pub fn attention<K, V>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        self.attention_with(keys, values, &AttentionOptions::new())
    }

    /// [`attention`](Self::attention) in which no query sees a later key. The last query goes with the last key.
    #[track_caller]
    pub fn causal_attention<K, V>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        self.attention_with(keys, values, &AttentionOptions::new().causal())
    }

    /// [`attention`](Self::attention) to the keys where `mask`, which broadcasts to `[.., T, U]`, is true.
    ///
    /// A query that sees no key gets zeros. Hidden keys and values must still be finite.
    #[track_caller]
    pub fn masked_attention<K, V, M>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        mask: &Tensor<M, bool>,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        M: ExpandsTo<S::Scores>,
        T: Float,
    {
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, &AttentionOptions::new().mask(mask)))
    }

    /// [`attention_with`](Self::attention_with) and a `bias` for the scores, whose shape the compiler checks: it must
    /// broadcast to `[.., T, U]`.
    #[track_caller]
    pub fn biased_attention<K, V, B>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        bias: &Tensor<B, T>,
        options: &AttentionOptions,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        B: ExpandsTo<S::Scores>,
        T: Float,
    {
        self.attention_with(keys, values, &options.clone().bias(bias))
    }

    /// [`attention`](Self::attention) with any [`AttentionOptions`].
    ///
    /// # Panics
    /// If an option is out of its range, or its tensor does not broadcast as it says.
    #[track_caller]
    pub fn attention_with<K, V>(
        &self,
        keys: &Tensor<K, T>,
        values: &Tensor<V, T>,
        options: &AttentionOptions,
    ) -> Tensor<<S as Attend<K, V>>::Out, T>
    where
        S: Attend<K, V>,
        T: Float,
    {
        Tensor::checked(self.raw.attention(&keys.raw, &values.raw, options))
    }
}
