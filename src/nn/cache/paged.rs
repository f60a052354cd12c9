//! What a [`KvCache`] does in a step that takes the tokens of several sequences as one.
//!
//! The pages are no tensors. Attention is a host kernel that finds them in a table, so they are no part of any plan.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::KvCache;
use crate::backend::{Array, Device, Span, attend_to_pages};
use crate::error::Result;
use crate::graph::Node;
use crate::ir::{Attention, DType, count};
use crate::tensor::raw;

/// The sequences of the step that is running, in the order of its tokens.
#[derive(Clone, Default)]
pub(crate) struct PageTable(Arc<Mutex<Vec<Span>>>);

impl PageTable {
    pub fn spans(&self) -> MutexGuard<'_, Vec<Span>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A cache for each layer of a model on `device`.
    pub fn caches(&self, layers: usize, device: Device) -> Vec<KvCache> {
        let paged = |layer| Some(Paged { table: self.clone(), layer, device });
        (0..layers).map(|layer| KvCache { paged: paged(layer), ..KvCache::new(0) }).collect()
    }
}

#[derive(Clone)]
pub(super) struct Paged {
    table: PageTable,
    layer: usize,
    device: Device,
}

impl Paged {
    /// `batch` is what the leading axes of the queries, the keys and the values broadcast to.
    #[track_caller]
    pub fn attend(&self, [q, k, v]: [&Node; 3], options: Attention, batch: &[usize]) -> Result<Node> {
        let (key_heads, matrix) = k.shape().split_at(k.rank() - 2);
        let shared = key_heads.iter().rposition(|&size| size != 1).map_or(0, |last| last + 1);
        let are_grouped = key_heads.len() == batch.len() && key_heads[..shared] == batch[..shared];
        if !are_grouped || *q.shape() != [batch, matrix].concat() || k.shape() != v.shape() || q.len() == 0 {
            return raw::fail(
                "KvCache",
                "in a session, queries, keys and values must be alike, except that the last axes of heads may share keys",
            );
        }
        let by_position =
            |x: &Node| x.reshape(&[x.len() / count(matrix), matrix[0], matrix[1]]).transpose(0, 1);
        let inputs = [q, k, v].map(by_position);
        let Self { table, layer, device } = self.clone();
        let kernel = move |inputs: Vec<Array>| {
            attend_to_pages(&mut table.spans(), layer, [&inputs[0], &inputs[1], &inputs[2]], &options, device)
        };
        let out = Node::host(Arc::new(kernel), &inputs, inputs[0].shape(), DType::F32);
        Ok(out.transpose(0, 1).reshape(q.shape()))
    }
}
