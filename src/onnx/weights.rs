//! A model's own tensors, as parameters and buffers.

use super::origin::Origin;
use super::trainable::Trainable;
use super::value::Edge;
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::shape::Any;
use crate::{Buffer, Module, Param, Tensor};

/// One of the model's own tensors.
#[derive(Clone)]
pub(super) struct Weight {
    pub name: String,
    pub edge: usize,
    /// That which the graph expects. The weights themselves are f32.
    pub dtype: DType,
    pub holder: Holder,
}

#[derive(Clone)]
pub(super) enum Holder {
    Param(Param<Any>),
    Buffer(Buffer<Any>),
}

impl Weight {
    /// What the graph reads.
    pub fn read(&self) -> Edge {
        match &self.holder {
            Holder::Buffer(buffer) => buffer.tensor().node().cast(self.dtype).into(),
            Holder::Param(param) => {
                let kept = param.kept();
                let mut edge = Edge::from(kept.decoded().cast(self.dtype));
                if self.dtype == DType::F32 {
                    edge.origin = Origin::Weights(kept);
                }
                edge
            }
        }
    }
}

pub(super) fn weight(
    name: &str,
    edge: usize,
    array: Array,
    is_statistic: bool,
    trainable: &Trainable,
) -> Result<Weight> {
    let dtype = array.dtype();
    let array = Node::from_array(array, None).cast(DType::F32).array()?;
    let trains = trainable.contains(name, &array.layout().shape, &array.dense()?);
    let tensor = Tensor::wrap(crate::tensor::on_cpu(array));
    let holder = if is_statistic {
        Holder::Buffer(Buffer::new(tensor))
    } else {
        let mut param = Param::new(tensor);
        param.set_frozen(!trains);
        Holder::Param(param)
    };
    Ok(Weight { name: name.to_owned(), edge, dtype, holder })
}
