//! Products, and what layers take.

use super::Raw;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::Dims;
use crate::shape::check;

impl Raw {
    #[track_caller]
    pub(crate) fn matmul(&self, other: &Self) -> Result<Node> {
        let a = &self.node;
        let b = &other.node;
        let depth = self.size("matmul", -1)?;
        let found = other.size("matmul", if b.rank() == 1 { -1 } else { -2 })?;
        self.broadcasts("matmul", other, 2)?;
        if depth != found {
            return self.mismatch(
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
}
