//! A graph in f16 or bf16 is computed in f32, as ONNX Runtime does on a CPU. So it takes the same kernels as any other.
//!
//! Values are rounded only by an explicit `Cast`, and as the model's outputs.

use std::rc::Rc;

use super::fold::Small;
use super::graph::Graph;
use super::item::Item;
use super::value::Edge;
use super::weights::Weight;
use crate::error::Result;
use crate::ir::DType;

pub(super) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn has_halves(edge: &Edge) -> bool {
    is_half(edge.element_type().dtype())
}

/// Widens what a model holds, once.
pub(super) fn widen_stored(graph: &mut Graph, weights: &mut [Weight]) -> Result<()> {
    weights.iter_mut().for_each(|weight| weight.dtype = DType::F32);
    graph.for_each(&mut |graph| {
        for (_, constant) in &mut graph.constants {
            let edge = constant.edge();
            if has_halves(&edge) {
                *constant = edge.node().cast(DType::F32).array()?.into();
            }
        }
        Ok(())
    })
}

/// Widens an input, or what a step has made.
pub(super) fn widened(item: Item) -> Item {
    let widen = |edge: &Edge| match &edge.small {
        Some(small) => Edge::from(Small { dtype: DType::F32, ..small.clone() }),
        None => edge.node().cast(DType::F32).into(),
    };
    match item {
        Item::Tensor(edge) if has_halves(&edge) => Item::Tensor(widen(&edge)),
        // The tensors of a sequence have one type.
        Item::Sequence(edges) if edges.first().is_some_and(|first| has_halves(first)) => {
            Item::Sequence(edges.iter().map(|edge| Rc::new(widen(edge))).collect())
        }
        other => other,
    }
}
