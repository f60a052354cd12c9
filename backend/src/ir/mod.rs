//! Plain data that the layers above exchange: element types, layouts, ops, programs and plans.

mod attention;
mod bytes;
pub mod dropout;
mod dtype;
mod encoding;
mod for_loop;
mod idx;
mod infer;
mod layout;
mod nested;
mod numerical;
mod op;
mod paged;
pub(crate) mod plan;
mod program;
mod recurrent;
mod requirement;
mod scalar;
mod target;
mod window;

pub use attention::{Attention, AttentionInputs};
pub(crate) use bytes::vec_bytes;
use dtype::Sealed;
pub use dtype::{AnyAxis, DType, Element, Float, Index, Number, Position, ProductTypes};
pub use encoding::Encoding;
pub use for_loop::ForLoop;
pub use idx::Idx;
pub use infer::{Type, TypeRef, broadcast_shapes};
pub use layout::{Dims, Layout, Strides, View, count, inverse_permutation};
pub use nested::NestedArrays;
pub use numerical::Numerical;
pub use op::{Arg, Binary, Composite, Elementwise, Op, Reduction, Site, Unary};
pub use paged::{PAGE, PagedInputs, PagedSizes, Pages};
pub use program::{Instr, Origin, Program};
pub use recurrent::Cell;
pub use requirement::Requirement;
pub use scalar::Scalar;
pub use target::{Costs, Steps, Target};
pub use window::{ConvPass, Convolution, Pool, Sliding, Slidings, winners};

pub use crate::with_element;
