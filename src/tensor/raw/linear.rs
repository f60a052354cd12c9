//! Products and attention.

use super::Raw;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Attention, AttentionInputs, Dims, ProductTypes, broadcast_shapes};
use crate::shape::check;
use crate::tensor::AttentionOptions;

impl Raw {
    #[track_caller]
    pub(crate) fn matmul(&self, other: &Self) -> Result<Node> {
        let a = &self.node;
        let b = &other.node;
        let depth = self.size("matmul", -1)?;
        let found = other.size("matmul", if b.rank() == 1 { -1 } else { -2 })?;
        self.broadcasts("matmul", other, 2)?;
        if depth != found {
            return self.misfit(
                "matmul",
                other,
                format_args!("the left has {depth} columns, the right has {found} rows"),
            );
        }
        if a.rank() > 1 && b.rank() > 1 {
            return Ok(a.matmul(b));
        }
        let as_matrix = |x: &Node, axis| if x.rank() == 1 { x.unsqueeze(axis) } else { x.clone() };
        let product = as_matrix(a, 0).matmul(&as_matrix(b, 1));
        let added = [(a, 2), (b, 1)]
            .into_iter()
            .filter(|(x, _)| x.rank() == 1)
            .map(|(_, back)| product.rank() - back);
        Ok(product.squeeze(&added.collect::<Dims>()))
    }

    /// Fails unless the last axis has the `width` that a layer takes.
    #[track_caller]
    pub(crate) fn has_features(&self, layer: &'static str, width: usize) -> Result<()> {
        self.require(
            layer,
            check::equal(
                Some(width),
                Some(self.size(layer, -1)?),
                "the layer takes # features, but its input has #",
            ),
        )?;
        Ok(())
    }

    /// Fails unless the axis 1 has the `channels` that a layer takes.
    pub(crate) fn has_channels(&self, layer: &'static str, channels: usize) -> Result<()> {
        let found = self.size(layer, 1)?;
        self.require(
            layer,
            check::equal(Some(channels), Some(found), "the layer takes # channels, but its input has #"),
        )
    }

    /// What the leading axes of these queries, and of keys and values that must fit them, broadcast to.
    #[track_caller]
    pub(crate) fn attention_batch(&self, keys: &Self, values: &Self) -> Result<Dims> {
        const OP: &str = "attention";
        let batch = broadcast_of(self, keys, values)?;
        if self.size(OP, -1)? != keys.size(OP, -1)? {
            return self.misfit(OP, keys, "queries and keys must be equally wide");
        }
        if keys.size(OP, -2)? != values.size(OP, -2)? {
            return keys.misfit(OP, values, "there must be as many keys as values");
        }
        Ok(batch)
    }

    /// `options` has the mask, the lengths, the bias and the random key, if there are any.
    #[track_caller]
    pub(crate) fn attention(&self, keys: &Self, values: &Self, options: &AttentionOptions) -> Result<Node> {
        const OP: &str = "attention";
        let batch = self.attention_batch(keys, values)?;
        let scores = [&batch[..], &[self.size(OP, -2)?, keys.size(OP, -2)?]].concat();
        options.mask.iter().try_for_each(|mask| mask.expands_to(OP, &scores))?;
        options.bias.iter().try_for_each(|bias| bias.expands_to("attention's bias", &scores))?;
        options.lengths.iter().try_for_each(|lengths| lengths.expands_to("attention's lengths", &batch))?;
        let dtype = self.node.dtype();
        let bias = options.bias.as_ref().map(|bias| bias.node.cast(dtype.wide()));
        let lengths = options.lengths.as_ref().map(|lengths| &lengths.node);
        let lengths = lengths.map(|lengths| lengths.regroup(lengths.rank()..lengths.rank(), &[1, 1]));
        let inputs = AttentionInputs {
            q: &self.node,
            k: &keys.node,
            v: &values.node,
            mask: options.mask.as_ref().map(|mask| &mask.node),
            lengths: lengths.as_ref(),
            bias: bias.as_ref(),
            random_key: options.dropout.as_ref().map(|(_, key)| key.0.each_ref()),
        };
        let plain = Attention::plain(self.size(OP, -1)?, ProductTypes::of(dtype));
        Ok(Node::attention(inputs, options.applied_to(plain)?, &batch))
    }
}

/// What the axes before the last two broadcast to.
#[track_caller]
fn broadcast_of(queries: &Raw, keys: &Raw, values: &Raw) -> Result<Dims> {
    queries.broadcasts_with_both("attention", keys, values, 2)?;
    let mut batch = Dims::new();
    for x in [queries, keys, values] {
        batch = broadcast_shapes(&batch, &x.node.shape()[..x.axis("attention", -2)?])
            .expect("they have been checked");
    }
    Ok(batch)
}
