//! Which values survive a change of element type. A float may be rounded, but nothing may wrap or overflow.

use half::{bf16, f16};

use crate::backend::Array;
use crate::ir::{DType, Element, Scalar, with_element};

/// The lowest and the highest value of a type.
fn range(dtype: DType) -> (f64, f64) {
    let around_zero = |most: f64| (-most, most);
    match dtype {
        DType::F64 => around_zero(f64::MAX),
        DType::F32 => around_zero(f32::MAX.into()),
        DType::BF16 => around_zero(bf16::MAX.into()),
        DType::F16 => around_zero(f16::MAX.into()),
        DType::I64 => (i64::MIN as f64, i64::MAX as f64),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::U64 => (0.0, u64::MAX as f64),
        DType::U32 => (0.0, u32::MAX.into()),
        DType::U8 => (0.0, u8::MAX.into()),
        DType::Bool => (0.0, 1.0),
    }
}

fn fits(value: Scalar, dtype: DType) -> bool {
    match (value, with_element!(dtype, T => T::from_scalar(value).to_scalar())) {
        (_, Scalar::Float(converted)) => converted.is_finite() || !value.to_f64().is_finite(),
        (Scalar::Int(n), Scalar::Int(converted)) => n == converted,
        (Scalar::Float(x), Scalar::Int(converted)) => x.fract() == 0.0 && x as i128 == converted,
    }
}

/// The first element that `dtype` cannot hold.
pub(crate) fn first_misfit(array: &Array, dtype: DType) -> Option<String> {
    let ((low, high), (lowest, highest)) = (range(array.dtype()), range(dtype));
    if (dtype.is_float() || !array.dtype().is_float()) && lowest <= low && high <= highest {
        return None;
    }
    with_element!(array.dtype(), T => {
        let mut values = (0..array.layout().len()).map(|index| array.get::<T>(index));
        values.find(|value| !fits(value.to_scalar(), dtype)).map(|value| value.to_string())
    })
}
