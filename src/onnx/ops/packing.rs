//! Small codes that are packed into words. It is all changes of base, with the lowest digit first.

use super::Outputs;
use super::checked::{one, require};
use super::movement::zero;
use crate::backend::Array;
use crate::error::Result;
use crate::graph::Node;
use crate::ir::DType;
use crate::onnx::call::{Call, fail};
use crate::onnx::element::ElementType;
use crate::onnx::tensors::checked_shape;

/// The digits of one number.
#[derive(Clone, Copy)]
struct Digits {
    base: u64,
    count: usize,
}

impl Digits {
    fn bits(count: usize) -> Self {
        Self { base: 2, count }
    }

    fn powers(self) -> Node {
        let powers: Vec<u64> = (0..self.count as u32).map(|at| self.base.pow(at)).collect();
        Node::from_array(Array::from_vec(powers, &[self.count]), None)
    }

    /// The numbers whose digits lie along the last axis, with zeros for any that the last number lacks.
    fn joined(self, digits: &Node) -> Node {
        let last = digits.rank() - 1;
        let len = digits.shape()[last];
        let numbers = len.div_ceil(self.count);
        let whole = digits.pad(last, 0, numbers * self.count - len, &zero(digits));
        whole
            .regroup(last..last + 1, &[numbers, self.count])
            .mul(self.powers())
            .sum(&[last + 1])
            .squeeze(&[last + 1])
    }

    /// The first `len` digits of the numbers along the last axis.
    fn split(self, numbers: &Node, len: usize) -> Node {
        let last = numbers.rank() - 1;
        let digits = numbers.unsqueeze(last + 1).div(self.powers()).rem(self.base as f64);
        digits.regroup(last..last + 2, &[numbers.shape()[last] * self.count]).narrow(last, 0, len)
    }
}

/// A group of codes, and the bits that its number takes.
fn group(call: &Call) -> Result<(Digits, Digits)> {
    let (base, count) = match (call.int("bits")?, call.int("radix")?, call.int("group_size")?) {
        (Some(bits @ 1..=8), None, None) => (1i64 << bits, 1),
        (None, Some(base @ 2..=256), Some(count @ 1..=63)) => (base, count as u32),
        _ => return fail("it needs `bits` from 1 to 8, or `radix` from 2 to 256 with `group_size`"),
    };
    let Some(numbers) = base.checked_pow(count) else { return fail("a group of codes must fit 63 bits") };
    Ok((
        Digits { base: base as u64, count: count as usize },
        Digits::bits((numbers - 1).ilog2() as usize + 1),
    ))
}

fn word(dtype: DType) -> Result<Digits> {
    require(
        matches!(dtype, DType::U8 | DType::U32),
        format_args!("it is not implemented for words of {dtype}"),
    )?;
    Ok(Digits::bits(8 * dtype.size()))
}

/// `formula` of the first input as u64, with the attribute `axis` as its last one.
fn along_axis(call: &Call, formula: impl FnOnce(&Node, usize) -> Result<Node>) -> Result<Outputs> {
    let x = call.node(0)?;
    let axis = call.axis("axis", -1, x.rank())?;
    checked_shape(&[x.len(), u64::BITS as usize])?;
    one(formula(&x.cast(DType::U64).transpose(axis, x.rank() - 1), x.shape()[axis])?
        .transpose(axis, x.rank() - 1))
}

pub(super) fn pack(call: &Call) -> Result<Outputs> {
    let dtype = ElementType::native(call.int("output_type")?.unwrap_or(2))?;
    let ((codes, bits), word) = (group(call)?, word(dtype)?);
    along_axis(call, |x, len| {
        Ok(word.joined(&bits.split(&codes.joined(x), len.div_ceil(codes.count) * bits.count)).cast(dtype))
    })
}

pub(super) fn unpack(call: &Call) -> Result<Outputs> {
    let ((codes, bits), word) = (group(call)?, word(call.node(0)?.dtype())?);
    let len = checked_shape(&[call.one_int(1, None)?])?[0];
    let used_bits = len.div_ceil(codes.count) * bits.count;
    along_axis(call, |x, words| {
        require(
            words == used_bits.div_ceil(word.count),
            format_args!("{words} words do not hold {len} codes"),
        )?;
        Ok(codes.split(&bits.joined(&word.split(x, used_bits)), len).cast(DType::U8))
    })
}
