//! The operands of attention on a paged KV cache.

use smallvec::SmallVec;

use super::Attention;

/// The positions of a page. It is a multiple of two of a CPU's vectors, and the lanes of a GPU's warp.
pub const PAGE: usize = 32;

/// Which half of a KV cache some pages hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pages {
    /// `[pages, kv heads, head dim, PAGE]`. A vector then holds one feature of many keys, and no score is summed across lanes.
    Keys,
    /// `[pages, kv heads, PAGE, head dim]`
    Values,
}

impl Pages {
    pub fn shape(self, pages: usize, kv_heads: usize, head_dim: usize) -> [usize; 4] {
        match self {
            Self::Keys => [pages, kv_heads, head_dim, PAGE],
            Self::Values => [pages, kv_heads, PAGE, head_dim],
        }
    }

    /// The order of axes that gives `[pages, PAGE, kv heads, head dim]`.
    pub fn by_position(self) -> [usize; 4] {
        match self {
            Self::Keys => [0, 3, 1, 2],
            Self::Values => [0, 2, 1, 3],
        }
    }

    /// Within a head's part of a page: from one position to the next, and from one feature to the next.
    pub fn strides(self, head_dim: usize) -> [usize; 2] {
        match self {
            Self::Keys => [1, PAGE],
            Self::Values => [head_dim, 1],
        }
    }
}

/// The inputs of `Composite::PagedAttention`. A page or a sequence that is out of range stands for the last one.
#[derive(Clone, Copy)]
pub struct PagedInputs<T> {
    /// `[batch, queries, heads, head dim]`. The last query of an entry stands at the last of its keys.
    pub q: T,
    /// Laid out as [`Pages`] says, in f32, f16 or bf16.
    pub keys: T,
    pub values: T,
    /// The block table, u32 `[sequences, pages]`: each sequence's pages, in order.
    pub table: T,
    /// u32 `[batch]`: each entry's row of the table. Several entries may be tokens of one sequence.
    pub sequences: T,
    /// u32 `[batch]`: the keys of that sequence which count for the entry.
    pub lengths: T,
    /// f32 `[heads]`: a score that joins each softmax of a head, and has no value.
    pub sinks: Option<T>,
    /// f32 `[batch, heads, queries, keys]`. No entry then has more than so many keys.
    pub bias: Option<T>,
}

impl<T> PagedInputs<T> {
    /// Names the op's inputs. `None` if they are too few or too many.
    pub fn of(options: &Attention, list: impl IntoIterator<Item = T>) -> Option<Self> {
        let mut list = list.into_iter();
        let inputs = Self {
            q: list.next()?,
            keys: list.next()?,
            values: list.next()?,
            table: list.next()?,
            sequences: list.next()?,
            lengths: list.next()?,
            sinks: if options.has_sinks { Some(list.next()?) } else { None },
            bias: if options.has_bias { Some(list.next()?) } else { None },
        };
        list.next().is_none().then_some(inputs)
    }

    /// In the op's order.
    pub fn into_list(self) -> SmallVec<[T; 7]> {
        let always = [self.q, self.keys, self.values, self.table, self.sequences, self.lengths];
        always.into_iter().chain(self.sinks).chain(self.bias).collect()
    }
}

/// The sizes of a paged attention.
#[derive(Clone, Copy, Debug)]
pub struct PagedSizes {
    pub batch: usize,
    pub queries: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// Those of the cache.
    pub pages: usize,
    /// The rows and the columns of the block table.
    pub sequences: usize,
    pub table_width: usize,
    /// The most that an entry can have.
    pub max_keys: usize,
}

impl PagedSizes {
    /// From inputs whose ranks are right.
    pub fn of<'a, T>(inputs: &'a PagedInputs<T>, shape: impl Fn(&'a T) -> &'a [usize]) -> Self {
        let (q, values, table) = (shape(&inputs.q), shape(&inputs.values), shape(&inputs.table));
        Self {
            batch: q[0],
            queries: q[1],
            heads: q[2],
            kv_heads: values[1],
            head_dim: q[3],
            value_dim: values[3],
            pages: values[0],
            sequences: table[0],
            table_width: table[1],
            max_keys: inputs.bias.as_ref().map_or(table[1].saturating_mul(PAGE), |bias| shape(bias)[3]),
        }
    }

    /// The query heads that share a key head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }
}
