//! The two ops of a paged KV cache as nodes, and their definitions in simpler ops.

use std::panic::Location;

use crate::graph::Node;
use crate::ir::{
    Arg, Attention, AttentionInputs, Composite, Op, PAGE, PagedInputs, PagedSizes, Pages, inverse_permutation,
};

impl Node {
    /// See `Composite::PagedAttention`. Whether there are sinks and a bias goes into the options.
    #[track_caller]
    pub fn paged_attention(inputs: PagedInputs<&Self>, options: Attention) -> Self {
        let (has_sinks, has_bias) = (inputs.sinks.is_some(), inputs.bias.is_some());
        let options = Attention { causal: true, has_sinks, has_bias, ..options };
        let op = Op::Composite(Composite::PagedAttention(options));
        Self::with_argument(op, &inputs.into_list(), Arg::Site(Location::caller()))
    }

    /// See `Composite::WritePages`. Where nothing else holds this node, evaluation writes just those slots.
    #[track_caller]
    pub fn write_pages(&self, half: Pages, rows: &Self, slots: &Self) -> Self {
        let op = Op::Composite(Composite::WritePages(half));
        Self::with_argument(op, &[self, rows, slots], Arg::Site(Location::caller()))
    }
}

/// The rows of `table` at `index`, where one that is out of range stands for the last.
fn rows(table: &Node, index: &Node, site: Arg) -> Node {
    let table = table.regroup(1..table.rank(), &[table.len() / table.shape()[0]]);
    let index = index.reshape(&[index.len()]).min((table.shape()[0] - 1) as f64);
    Node::with_argument(Op::Composite(Composite::GatherRows), &[&table, &index], site)
}

/// Each entry's keys and values are gathered from its pages, and attention with lengths does the rest.
pub(in crate::graph) fn define(options: &Attention, inputs: &[&Node], site: Arg) -> Node {
    let inputs = PagedInputs::of(options, inputs.iter().copied()).expect("the op has been checked");
    let sizes = PagedSizes::of(&inputs, |input| input.shape());
    let PagedSizes { batch, queries, heads, kv_heads, table_width, max_keys, .. } = sizes;
    let by_group = |matrix: [usize; 2]| [batch, kv_heads, sizes.group(), matrix[0], matrix[1]];
    let lengths = inputs.lengths.reshape(&[batch, 1, 1, 1, 1]);
    let own_pages = rows(inputs.table, inputs.sequences, site);
    let gathered = |pages: &Node, half: Pages, dim: usize| {
        let all = rows(pages, &own_pages, site).reshape(&half.shape(batch * table_width, kv_heads, dim));
        let by_position =
            all.permute(&half.by_position()).reshape(&[batch, table_width * PAGE, kv_heads, 1, dim]);
        let by_head = by_position.fixed_narrow(1, 0, max_keys).permute(&[0, 2, 3, 1, 4]).widened();
        // The other slots may hold anything, and a weight of 0 would not hide a NaN.
        by_head.only_where(&by_head.positions(3).lt(&lengths), 0.0).expand(&by_group([max_keys, dim]))
    };
    let q = inputs.q.widened().transpose(1, 2).reshape(&by_group([queries, sizes.head_dim]));
    let k = gathered(inputs.keys, Pages::Keys, sizes.head_dim);
    let v = gathered(inputs.values, Pages::Values, sizes.value_dim);
    let bias = inputs.bias.map(|bias| bias.reshape(&by_group([queries, max_keys])));
    let operands = AttentionInputs {
        q: &q,
        k: &k,
        v: &v,
        mask: None,
        lengths: Some(&lengths),
        documents: None,
        bias: bias.as_ref(),
        random_key: None,
    };
    let sinks = inputs.sinks.map(|sinks| sinks.reshape(&[kv_heads, sizes.group(), 1, 1]));
    let out = Node::attention(operands, sinks.as_ref(), *options, &[batch, kv_heads, sizes.group()]);
    out.reshape(&[batch, heads, queries, sizes.value_dim]).transpose(1, 2)
}

/// A scatter into the slots, and into one more that takes all those out of range.
pub(in crate::graph) fn define_write(half: Pages, [pages, new, slots]: [&Node; 3], site: Arg) -> Node {
    let by_position = pages.permute(&half.by_position());
    let (count, width) = (pages.shape()[0] * PAGE, new.len() / slots.len());
    let table = by_position.reshape(&[count, width]).pad(0, 0, 1, &Node::constant(0.0, &[], pages.dtype()));
    let new = new.reshape(&[slots.len(), width]).cast(pages.dtype());
    let scatter = Op::Composite(Composite::ScatterRows { add: false });
    let written = Node::with_argument(scatter, &[&table, &slots.min(count as f64), &new], site);
    written
        .fixed_narrow(0, 0, count)
        .reshape(by_position.shape())
        .permute(&inverse_permutation(&half.by_position()))
}
