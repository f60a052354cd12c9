//! Which values survive a change of element type. A float may be rounded, but nothing may wrap or overflow.

use crate::backend::Array;
use crate::ir::{DType, Element, Scalar, with_element};

fn fits(value: Scalar, dtype: DType) -> bool {
    match (value, with_element!(dtype, T => T::from_scalar(value).to_scalar())) {
        (_, Scalar::Float(converted)) => converted.is_finite() || !value.to_f64().is_finite(),
        (Scalar::Int(n), Scalar::Int(converted)) => n == converted,
        (Scalar::Float(x), Scalar::Int(converted)) => x.fract() == 0.0 && x as i128 == converted,
    }
}

/// The first element that `dtype` cannot hold.
pub(crate) fn first_out_of_range(array: &Array, dtype: DType) -> Option<String> {
    let ((low, high), (lowest, highest)) = (array.dtype().range(), dtype.range());
    if (dtype.is_float() || !array.dtype().is_float()) && lowest <= low && high <= highest {
        return None;
    }
    with_element!(array.dtype(), T => {
        let mut values = (0..array.layout().len()).map(|index| array.get::<T>(index));
        values.find(|value| !fits(value.to_scalar(), dtype)).map(|value| value.to_string())
    })
}
