//! Attention's options, and the inputs that go with them.

use smallvec::SmallVec;

use super::ProductTypes;

/// `softmax(cap(scale q k^T) + bias) v` over the keys that each query sees, with dropout on the softmax.
///
/// The last of `m` queries goes with the last of `n` keys, so query `i` stands at key `i + n - m`. Numbers are the bits
/// of an f64. Query heads share a key head by a broadcast, which kernels read in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub types: ProductTypes,
    pub scale: u64,
    /// No query sees a key after its own.
    pub causal: bool,
    /// A query sees only keys that are less than this far from its own.
    pub window: Option<usize>,
    /// `cap(score) = soft_cap * tanh(score / soft_cap)`
    pub soft_cap: Option<u64>,
    /// The share of the weights to drop.
    pub dropout: Option<u64>,
    pub has_mask: bool,
    pub has_lengths: bool,
    /// The queries past the length see no key. It goes with neither causality nor a window.
    pub is_padded: bool,
    /// A query sees only the keys of its own document. There are as many queries as keys.
    pub has_documents: bool,
    pub has_bias: bool,
    /// Only paged attention has these. Elsewhere they scale the result, by the sums that the op keeps.
    pub has_sinks: bool,
}

/// All have the same leading axes, apart from the random key, which has none.
#[derive(Clone, Copy)]
pub struct AttentionInputs<T> {
    pub q: T,
    pub k: T,
    pub v: T,
    /// `[.., m, n]`, true where a query may see a key.
    pub mask: Option<T>,
    /// u32 `[.., 1, 1]`: the number of keys that count, which then stands for `n`.
    pub lengths: Option<T>,
    /// u32 `[.., m, 2]`: where each position's document starts and ends. Documents follow one another, so both grow.
    pub documents: Option<T>,
    /// `[.., m, n]`, of the accumulator's type.
    pub bias: Option<T>,
    /// The two halves of dropout's key.
    pub random_key: Option<[T; 2]>,
}

impl<T> AttentionInputs<T> {
    /// In the op's order.
    pub fn into_list(self) -> SmallVec<[T; 4]> {
        let optional = [self.mask, self.lengths, self.documents, self.bias].into_iter().flatten();
        [self.q, self.k, self.v]
            .into_iter()
            .chain(optional)
            .chain(self.random_key.into_iter().flatten())
            .collect()
    }
}

impl Attention {
    /// The inputs of the gradient that come before those of attention: the result's gradient, and both results.
    pub const GRAD_INPUTS: usize = 3;

    /// With no option, for queries of `width`.
    pub fn plain(width: usize, types: ProductTypes) -> Self {
        Self {
            types,
            scale: (width.max(1) as f64).sqrt().recip().to_bits(),
            causal: false,
            window: None,
            soft_cap: None,
            dropout: None,
            has_mask: false,
            has_lengths: false,
            is_padded: false,
            has_documents: false,
            has_bias: false,
            has_sinks: false,
        }
    }

    pub fn input_count(&self) -> usize {
        let flags = [self.has_mask, self.has_lengths, self.has_documents, self.has_bias];
        3 + flags.into_iter().filter(|&has| has).count() + 2 * usize::from(self.dropout.is_some())
    }

    /// Names the op's inputs.
    pub fn inputs<T>(&self, list: impl IntoIterator<Item = T>) -> AttentionInputs<T> {
        let mut list = list.into_iter();
        let mut next = || list.next().expect("there is an input for each option");
        AttentionInputs {
            q: next(),
            k: next(),
            v: next(),
            mask: self.has_mask.then(&mut next),
            lengths: self.has_lengths.then(&mut next),
            documents: self.has_documents.then(&mut next),
            bias: self.has_bias.then(&mut next),
            random_key: self.dropout.map(|_| [next(), next()]),
        }
    }
}
