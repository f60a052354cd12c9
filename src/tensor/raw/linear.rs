//! Products, attention, convolution and pooling.

use super::{Raw, fail};
use crate::graph::{Node, Pool, Sliding, broadcast_shapes};
use crate::ir::{Attention, Dims};
use crate::shape::check;
use crate::shape::describe::Operator;

impl Raw {
    #[track_caller]
    pub(crate) fn matmul(&self, other: &Self) -> Node {
        let a = &self.node;
        let b = &other.node;
        let depth = self.size("matmul", -1);
        let found = other.size("matmul", if b.rank() == 1 { -1 } else { -2 });
        self.broadcasts("matmul", other, 2);
        if depth != found {
            self.misfit(
                "matmul",
                other,
                format_args!("the left has {depth} columns, the right has {found} rows"),
            );
        }
        if a.rank() > 1 && b.rank() > 1 {
            return a.matmul(b);
        }
        let as_matrix = |x: &Node, axis| if x.rank() == 1 { x.unsqueeze(axis) } else { x.clone() };
        let product = as_matrix(a, 0).matmul(&as_matrix(b, 1));
        let added = [(a, 2), (b, 1)]
            .into_iter()
            .filter(|(x, _)| x.rank() == 1)
            .map(|(_, back)| product.rank() - back);
        product.squeeze(&added.collect::<Dims>())
    }

    /// Fails unless the last axis has the `width` that a layer takes.
    #[track_caller]
    pub(crate) fn has_features(&self, layer: &str, width: usize) {
        self.require(
            layer,
            check::equal(
                Some(width),
                Some(self.size(layer, -1)),
                "the layer takes # features, but its input has #",
            ),
        );
    }

    /// What the leading axes of these queries, and of keys and values that must fit them, broadcast to.
    #[track_caller]
    pub(crate) fn attention_batch(&self, keys: &Self, values: &Self) -> Dims {
        const OP: &str = "attention";
        let batch = broadcast_of(self, keys, values);
        if self.size(OP, -1) != keys.size(OP, -1) {
            self.misfit(OP, keys, "queries and keys must be equally wide");
        }
        if keys.size(OP, -2) != values.size(OP, -2) {
            keys.misfit(OP, values, "there must be as many keys as values");
        }
        batch
    }

    #[track_caller]
    pub(crate) fn attention(&self, keys: &Self, values: &Self, mask: Option<&Self>, causal: bool) -> Node {
        const OP: &str = "attention";
        let batch = self.attention_batch(keys, values);
        if let Some(mask) = mask {
            mask.expands_to(OP, &[&batch[..], &[self.size(OP, -2), keys.size(OP, -2)]].concat());
        }
        Node::attention(
            [&self.node, &keys.node, &values.node],
            mask.map(|mask| &mask.node),
            Attention { causal, limited: false },
            &batch,
        )
    }

    /// How a kernel of each size moves along the last axes, with each one's stride, padding and dilation.
    #[track_caller]
    fn slidings(&self, op: &str, kernel: &[usize], settings: &[[usize; 3]]) -> Vec<Sliding> {
        let mut slidings = Vec::new();
        for ((axis, &kernel), &[stride, padding, dilation]) in
            (-(kernel.len() as isize)..).zip(kernel).zip(settings)
        {
            let size = self.size(op, axis);
            self.require(op, check::window(Some(size), Some(kernel), [stride, padding, dilation]));
            let windows = Operator::Windows { stride, padding, dilation }.apply(size, kernel);
            slidings.push(Sliding { kernel, stride, padding, dilation, windows });
        }
        slidings
    }

    #[track_caller]
    pub(crate) fn convolve(&self, op: &str, weight: &Self, settings: &[[usize; 3]], groups: usize) -> Node {
        let spatial = settings.len();
        if weight.node.rank() != spatial + 2 || self.node.rank() <= spatial {
            self.misfit(
                op,
                weight,
                format_args!("the input needs at least {} axes, and the weight {}", spatial + 1, spatial + 2),
            );
        }
        let channels = self.size(op, -1 - spatial as isize);
        let filters = weight.node.shape();
        if let Some(message) =
            check::conv_groups(Some(channels), Some(filters[1]), Some(filters[0]), Some(groups))
        {
            self.misfit(op, weight, message.as_str());
        }
        self.node.convolve(&weight.node, &self.slidings(op, &filters[2..], settings), groups)
    }

    #[track_caller]
    pub(crate) fn pool(
        &self,
        op: &str,
        pool: Pool,
        axes: usize,
        kernel: usize,
        settings: [usize; 3],
    ) -> Node {
        self.node.pool(pool, &self.slidings(op, &vec![kernel; axes], &vec![settings; axes]))
    }

    #[track_caller]
    pub(crate) fn pool_to(&self, op: &str, pool: Pool, sizes: &[usize]) -> Node {
        for (axis, &size) in (-(sizes.len() as isize)..).zip(sizes) {
            if size == 0 || self.size(op, axis) == 0 {
                fail(op, format_args!("cannot pool the shape {self} to {sizes:?}: no size may be 0"));
            }
        }
        self.node.pool_to(pool, sizes)
    }
}

/// What the axes before the last two broadcast to.
#[track_caller]
fn broadcast_of(queries: &Raw, keys: &Raw, values: &Raw) -> Dims {
    queries.broadcasts_with_both("attention", keys, values, 2);
    let mut batch = Dims::new();
    for x in [queries, keys, values] {
        batch = broadcast_shapes(&batch, &x.node.shape()[..x.axis("attention", -2)]);
    }
    batch
}
