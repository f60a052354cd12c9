//! What a [`KvCache`](super::KvCache) does with its pages, whoever owns them.

use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Attention, DType, Dims, PAGE, PagedInputs, Pages, broadcast_shapes, count};
use crate::tensor::raw::{self, Heads};

/// Where the tokens of one pass find their keys, and put their own. All are u32.
#[derive(Clone)]
pub(crate) struct PageMap {
    /// `[sequences, pages]`: the block table.
    pub table: Node,
    /// `[batch]`: each entry's row of the table, and its keys there, with the new ones.
    pub sequences: Node,
    pub lengths: Node,
    /// For each new key, `page * PAGE + position`. Padding has one that is out of range.
    pub slots: Node,
}

/// Whether a call of attention brings its keys and values, or an earlier layer of the pass has brought the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::nn) enum Keys {
    New,
    Shared,
}

/// The sizes of one layer's pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LayerShape {
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// No query reads further back than this, so older pages can be freed.
    pub window: Option<usize>,
}

impl LayerShape {
    /// Those of so many pages of keys, and of values.
    pub fn shapes(&self, pages: usize) -> [[usize; 4]; 2] {
        [
            Pages::Keys.shape(pages, self.kv_heads, self.head_dim),
            Pages::Values.shape(pages, self.kv_heads, self.value_dim),
        ]
    }
}

/// The tensors of one call of attention, with their leading axes joined as the paged ops take them.
pub(super) struct Operands {
    /// `[batch, queries, heads, head dim]`
    q: Node,
    /// `[sequences, new positions, kv heads, dim]`
    new: [Node; 2],
    /// `[batch, heads, queries, keys]`
    bias: Option<Node>,
    /// `[heads]`
    sinks: Option<Node>,
    options: Attention,
    /// The axes before the heads, of the queries and of the keys.
    batch_axes: Dims,
    sequence_axes: Dims,
    result_shape: Dims,
}

/// `[.., heads, length, dim]`, broadcast to these leading axes and heads, as `[joined, heads, length, dim]`.
fn joined(x: &Node, leading: &[usize], heads: usize) -> Node {
    let &[len, dim] = x.shape().last_chunk().expect("a matrix");
    x.expand(&[leading, &[heads, len, dim]].concat()).reshape(&[count(leading), heads, len, dim])
}

/// The axes before the heads, and the heads.
fn split_heads(leading: &[usize]) -> (Dims, usize) {
    leading.split_last().map_or((Dims::new(), 1), |(&heads, others)| (others.into(), heads))
}

impl Operands {
    /// `heads` has found that the three fit, and `bias` has the shape of the scores.
    #[track_caller]
    pub fn new(
        heads: &Heads,
        [q, k, v]: [&Node; 3],
        bias: Option<&Node>,
        sinks: Option<Node>,
        options: Attention,
    ) -> Self {
        let leading = |x: &Node| Dims::from_slice(&x.shape()[..x.rank() - 2]);
        let result_shape = heads.scores(q.shape()[q.rank() - 2], v.shape()[v.rank() - 1]);
        let (batch_axes, heads) = split_heads(&result_shape[..result_shape.len() - 2]);
        let (sequence_axes, kv_heads) =
            split_heads(&broadcast_shapes(&leading(k), &leading(v)).expect("they broadcast"));
        // Heads with no features score 0, as do those with one feature of 0, which the kernels can take.
        let with_features = |x: &Node| match x.shape()[x.rank() - 1] {
            0 => Node::constant(0.0, &x.resized(x.rank() - 1, 1), x.dtype()),
            _ => x.clone(),
        };
        let (q, k) = (&with_features(q), &with_features(k));
        Self {
            q: joined(q, &batch_axes, heads).transpose(1, 2),
            new: [k, v].map(|x| joined(x, &sequence_axes, kv_heads).transpose(1, 2)),
            bias: bias.map(|bias| joined(bias, &batch_axes, heads)),
            sinks,
            options,
            batch_axes,
            sequence_axes,
            result_shape,
        }
    }

    pub fn layer_shape(&self) -> LayerShape {
        let [keys, values] = self.new.each_ref().map(Node::shape);
        // A bias counts its keys from the first, so none may go.
        let window = self.options.window.filter(|_| self.bias.is_none());
        LayerShape { kv_heads: keys[2], head_dim: keys[3], value_dim: values[3], window }
    }

    pub fn sequences(&self) -> usize {
        self.new[0].shape()[0]
    }

    /// The shapes of the keys and of the values, without their lengths.
    pub fn sizes(&self) -> Dims {
        let LayerShape { kv_heads, head_dim, value_dim, .. } = self.layer_shape();
        self.sequence_axes.iter().copied().chain([kv_heads, head_dim, value_dim]).collect()
    }

    /// The result of a pass that is never evaluated. It depends on all the operands, so that a walk finds how they are made.
    pub fn stand_in(&self) -> Node {
        let mut result = Node::constant(0.0, &self.result_shape, DType::F32);
        for operand in [&self.q].into_iter().chain(&self.new).chain(&self.bias) {
            result = result.add(operand.sum(&[0, 1, 2, 3]).reshape(&[]));
        }
        result
    }

    /// For sequences that each own `pages` in a row, and have `start` keys before the new ones and `length` with them.
    #[track_caller]
    pub fn contiguous_map(&self, pages: usize, [start, length]: [&Node; 2]) -> PageMap {
        let (sequences, new) = (self.sequences(), self.new[0].shape()[1]);
        // One token of one sequence, which is the usual step, needs no arithmetic.
        let mut slots = start.clone();
        if new != 1 {
            slots = slots.add(Node::iota(&[new], DType::U32));
        }
        if sequences != 1 {
            slots = slots.add(Node::iota(&[sequences, 1], DType::U32).mul((pages * PAGE) as f64));
        }
        let batch = count(&self.batch_axes);
        PageMap {
            table: Node::iota(&[sequences, pages], DType::U32),
            sequences: Node::iota(&self.sequence_axes, DType::U32).expand(&self.batch_axes).reshape(&[batch]),
            lengths: length.expand(&[batch]),
            slots: slots.reshape(&[sequences * new]),
        }
    }

    /// Fails unless there is a query and a key for each of a pass's `[batch, length]` tokens. A layer that adds no keys may
    /// have queries for only the last ones.
    pub fn require_tokens(&self, [batch, len]: [usize; 2], keys: Keys) -> Result<()> {
        let queries = if keys == Keys::New { len } else { len.min(self.q.shape()[1]) };
        let has = |x: &Node, len: usize| x.shape()[..2] == [batch, len] && x.len() > 0;
        if has(&self.q, queries) && has(&self.new[0], len) {
            return Ok(());
        }
        raw::fail(
            super::OP,
            format_args!(
                "in a session, queries, keys and values must be `[batch, heads, length, head dim]` for the {batch} x {len} tokens of the pass"
            ),
        )
    }

    /// Writes the new keys and values into `stores`.
    #[track_caller]
    pub fn write(&self, stores: &mut [Node; 2], map: &PageMap) {
        for ((store, new), half) in stores.iter_mut().zip(&self.new).zip([Pages::Keys, Pages::Values]) {
            if new.len() > 0 {
                *store = store.write_pages(half, &new.regroup(0..2, &[map.slots.len()]), &map.slots);
            }
        }
    }

    /// The attention to all that `stores` hold.
    #[track_caller]
    pub fn attend(&self, [keys, values]: &[Node; 2], map: &PageMap) -> Node {
        if count(&self.result_shape) == 0 || values.len() == 0 {
            return Node::constant(0.0, &self.result_shape, DType::F32);
        }
        let PageMap { table, sequences, lengths, .. } = map;
        let (sinks, bias) = (self.sinks.as_ref(), self.bias.as_ref());
        let inputs = PagedInputs { q: &self.q, keys, values, table, sequences, lengths, sinks, bias };
        Node::paged_attention(inputs, self.options).transpose(1, 2).reshape(&self.result_shape)
    }
}
