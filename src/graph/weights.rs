//! Matrices of weights in the form that they are kept in: any floats, or the blocks of an encoding.

use std::sync::Arc;

use super::Node;
use crate::backend::{Array, Codec};
use crate::ir::{Composite, DType, Dims, Encoding, Op, Site};

#[derive(Clone)]
pub(crate) struct Weights {
    pub node: Node,
    pub encoding: Option<Encoding>,
}

impl Weights {
    /// An f32 matrix whose rows are whole blocks, in `encoding`.
    pub fn encode(values: &Node, encoding: Encoding) -> Self {
        let shape = [values.shape()[0], values.shape()[1] / encoding.values, encoding.bytes];
        let encode = move |inputs: Vec<Array>| {
            Ok(Array::from_vec(Codec::of(encoding).encode_all(&inputs[0].dense::<f32>()?)?, &shape))
        };
        let node = Node::host(Arc::new(encode), std::slice::from_ref(values), &shape, DType::U8);
        Self { node, encoding: Some(encoding) }
    }

    /// That of the values.
    pub fn shape(&self) -> Dims {
        let blocks = self.encoding.and_then(|encoding| encoding.decoded_shape(self.node.shape()));
        blocks.unwrap_or_else(|| Dims::from_slice(self.node.shape()))
    }

    /// The values, as f32.
    pub fn decoded(&self) -> Node {
        match self.encoding {
            Some(encoding) => self.node.then(Op::Decode(encoding)),
            None => self.node.cast(DType::F32),
        }
    }

    /// The rows at `index`, as f32. Only those are decoded.
    #[track_caller]
    pub fn rows(&self, index: &Node, site: Site) -> Node {
        Self { node: self.node.gather_rows(index, site), ..*self }.decoded()
    }

    /// The same for `len` rows from `start` on.
    pub fn row_range(&self, start: usize, len: usize) -> Node {
        Self { node: self.node.narrow(0, start, len), ..*self }.decoded()
    }

    /// `x [.., k]` times this matrix or its transpose, which is never decoded as a whole.
    #[track_caller]
    pub fn product(&self, x: &Node, transposed: bool) -> Node {
        if x.len() == 0 || self.node.len() == 0 {
            return self.decoded_product(x, transposed);
        }
        Node::new(Op::Composite(Composite::Linear { transposed, encoding: self.encoding }), &[x, &self.node])
    }

    #[track_caller]
    pub(super) fn decoded_product(&self, x: &Node, transposed: bool) -> Node {
        let matrix = if transposed { self.decoded().t() } else { self.decoded() };
        x.widened().as_rows().matmul(&matrix).reshape(&x.resized(x.rank() - 1, matrix.shape()[1]))
    }
}
