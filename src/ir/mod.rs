//! Plain data that the layers above exchange: element types, layouts, ops, programs and plans.

mod attention;
mod bytes;
pub(crate) mod dropout;
mod dtype;
mod encoding;
mod infer;
mod layout;
mod op;
pub(crate) mod plan;
mod program;
mod recurrent;
mod scalar;
mod target;
mod window;

pub(crate) use attention::{Attention, AttentionInputs};
pub(crate) use bytes::vec_bytes;
pub(crate) use dtype::{AnyAxis, Position, ProductTypes, Sealed, with_element};
pub use dtype::{DType, Element, Float, Index, Number};
pub(crate) use encoding::Encoding;
pub(crate) use infer::{Type, TypeRef, broadcast_shapes};
pub(crate) use layout::{Dims, Layout, Strides, View, count, inverse_permutation};
pub(crate) use op::{Arg, Binary, Composite, Elementwise, Op, Reduction, Site, Unary};
pub(crate) use program::{Instr, Origin, Program};
pub use recurrent::Cell;
pub use scalar::Scalar;
pub(crate) use target::{Costs, Target};
pub(crate) use window::{ConvPass, Convolution, Pool, Sliding, Slidings, winners};
