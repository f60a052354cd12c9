//! Arithmetic on shapes, which is done while the graph is built and so is no part of it.
//!
//! Whatever is not folded here, or is in error, goes to the operator itself.

use smallvec::SmallVec;

use super::call::Call;
use super::element::ElementType;
use super::ops::{self, Range};
use crate::backend::Array;
use crate::graph::Node;
use crate::ir::Element as _;
use crate::ir::{Binary, DType, Dims, Elementwise, Scalar, Unary, count, with_element};

/// More than a tensor has axes.
const MOST: usize = 64;

/// A tensor of a few known values.
#[derive(Clone, Debug)]
pub(super) struct Small {
    pub shape: Dims,
    pub dtype: DType,
    pub values: std::sync::Arc<[Scalar]>,
}

impl Small {
    pub fn of(array: &Array) -> Option<Self> {
        let shape = array.layout().shape.clone();
        let dtype = array.dtype();
        let values = || with_element!(dtype, T => (0..count(&shape)).map(|at| array.get::<T>(at).to_scalar()).collect());
        (count(&shape) <= MOST).then(|| Self { values: values(), shape: shape.clone(), dtype })
    }

    pub fn sizes(sizes: &[usize], shape: &[usize]) -> Self {
        let values = sizes.iter().map(|&size| Scalar::Int(size as i128)).collect();
        Self { shape: shape.into(), dtype: DType::I64, values }
    }

    pub fn truth() -> Self {
        Self { shape: Dims::new(), dtype: DType::Bool, values: [Scalar::Int(1)].into() }
    }

    pub fn to_node(&self) -> Node {
        match self.values[..] {
            [Scalar::Float(only)] => Node::constant(only, &self.shape, self.dtype),
            [only] => Node::scalar(only, &self.shape, self.dtype),
            _ => with_element!(self.dtype, T => {
                let values = self.values.iter().map(|&value| T::from_scalar(value)).collect();
                Node::from_array(Array::from_vec::<T>(values, &self.shape), None)
            }),
        }
    }

    fn list(&self, values: impl Iterator<Item = Scalar>) -> Option<Self> {
        let values: std::sync::Arc<[Scalar]> = values.take(MOST + 1).collect();
        (values.len() <= MOST).then(|| Self {
            shape: Dims::from_slice(&[values.len()]),
            dtype: self.dtype,
            values,
        })
    }
}

/// For operands that each have one value, or the shape of the one with the most axes.
fn map(op: Elementwise, operands: &[&Small], dtype: DType) -> Option<Small> {
    let shape =
        &operands.iter().max_by_key(|operand| (operand.values.len() != 1, operand.shape.len()))?.shape;
    let fits = |operand: &&Small| {
        operand.shape == *shape || operand.values.len() == 1 && operand.shape.len() <= shape.len()
    };
    let value = |at: usize| {
        let args: SmallVec<[Scalar; 3]> =
            operands.iter().map(|operand| operand.values[at % operand.values.len()]).collect();
        op.apply(&args, dtype).cast(dtype)
    };
    operands.iter().all(fits).then(|| Small {
        shape: shape.clone(),
        dtype,
        values: (0..count(shape)).map(value).collect(),
    })
}

pub(super) type Folder = fn(&Call, &[&Small]) -> Option<Small>;

fn binary(op: Binary, inputs: &[&Small]) -> Option<Small> {
    let &[a, b] = inputs else { return None };
    let dtype = if op.is_comparison() { DType::Bool } else { a.dtype };
    (a.dtype == b.dtype && a.dtype != DType::Bool).then(|| map(Elementwise::Binary(op), inputs, dtype))?
}

fn reshaped(x: &Small, shape: crate::Result<Dims>) -> Option<Small> {
    Some(Small { shape: shape.ok()?, ..x.clone() })
}

/// The way to fold an operator whose inputs, of which there is at least one, are all small.
pub(super) fn folder(operator: &str) -> Option<Folder> {
    Some(match operator {
        "Add" => |_, inputs| binary(Binary::Add, inputs),
        "Sub" => |_, inputs| binary(Binary::Sub, inputs),
        "Mul" => |_, inputs| binary(Binary::Mul, inputs),
        "Div" => |_, inputs| binary(Binary::Div, inputs),
        "Max" => |_, inputs| binary(Binary::Max, inputs),
        "Min" => |_, inputs| binary(Binary::Min, inputs),
        "Equal" => |_, inputs| binary(Binary::Eq, inputs),
        "Less" => |_, inputs| binary(Binary::Lt, inputs),
        "LessOrEqual" => |_, inputs| binary(Binary::Le, inputs),
        "Greater" => |_, inputs| binary(Binary::Lt, &[inputs.get(1)?, inputs[0]]),
        "GreaterOrEqual" => |_, inputs| binary(Binary::Le, &[inputs.get(1)?, inputs[0]]),
        "Sqrt" => |_, inputs| {
            inputs[0]
                .dtype
                .is_float()
                .then(|| map(Elementwise::Unary(Unary::Sqrt), &inputs[..1], inputs[0].dtype))?
        },
        "Cast" => |call, inputs| {
            map(Elementwise::Cast, &inputs[..1], ElementType::native(call.int("to").ok()??).ok()?)
        },
        "Where" => |_, inputs| match inputs {
            [condition, yes, no] if condition.dtype == DType::Bool && yes.dtype == no.dtype => {
                map(Elementwise::Select, inputs, yes.dtype)
            }
            _ => None,
        },
        "Reshape" => |call, inputs| reshaped(inputs[0], ops::reshaped(call)),
        "Squeeze" => |call, inputs| reshaped(inputs[0], ops::squeezed(call)),
        "Unsqueeze" => |call, inputs| reshaped(inputs[0], ops::unsqueezed(call)),
        "Concat" => |call, inputs| {
            let are_lists = inputs.iter().all(|list| list.shape.len() == 1 && list.dtype == inputs[0].dtype);
            call.axis("axis", 0, 1).ok().filter(|_| are_lists)?;
            inputs[0].list(inputs.iter().flat_map(|list| list.values.iter().copied()))
        },
        "Gather" => |call, inputs| {
            let &[list, indices] = inputs else { return None };
            call.axis("axis", 0, 1).ok().filter(|_| list.shape.len() == 1 && !indices.dtype.is_float())?;
            let item = |index: &Scalar| {
                Some(list.values[super::call::position(index.to_int() as i64, list.values.len()).ok()?])
            };
            Some(Small {
                shape: indices.shape.clone(),
                dtype: list.dtype,
                values: indices.values.iter().map(item).collect::<Option<_>>()?,
            })
        },
        "Slice" => |call, inputs| match (&inputs[0].shape[..], &ops::ranges(call).ok()?[..]) {
            ([_], &[Range { start, step, len, .. }]) => inputs[0]
                .list((0..len as isize).map(|at| inputs[0].values[start.wrapping_add_signed(at * step)])),
            _ => None,
        },
        "ConstantOfShape" => {
            |call, inputs| match (&inputs[0].values[..], call.tensor("value").ok()??.small) {
                (&[Scalar::Int(len @ 0..)], Some(value)) if value.values.len() == 1 => {
                    value.list(std::iter::repeat_n(value.values[0], len as usize))
                }
                _ => None,
            }
        }
        _ => return None,
    })
}
