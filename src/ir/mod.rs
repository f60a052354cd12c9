//! Plain data that the layers above exchange: element types, layouts, primitives, programs and plans.

pub(crate) mod blocks;
mod dtype;
mod layout;
mod op;
pub(crate) mod plan;
mod program;
mod scalar;

pub(crate) use dtype::with_element;
pub use dtype::{DType, Element, Float, Index, Number};
pub(crate) use layout::{Dims, Layout, Strides, View, count};
pub(crate) use op::{Arg, Attention, Binary, Composite, Elementwise, Op, Reduction, Unary};
pub(crate) use program::{Instr, Program, Target};
pub use scalar::Scalar;
