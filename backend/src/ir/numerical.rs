//! The shapes of the FFTs and the factorizations. Each works on the items of a batch, whose leading axes all its inputs share.

pub use shapewise_numerics::Numerical;

use super::{DType, Dims, Type, TypeRef};

/// `None` if the inputs do not fit.
pub(super) fn infer(op: Numerical, inputs: &[TypeRef]) -> Option<Type> {
    let first = inputs.first()?;
    let batch = &first.shape[..first.shape.len().checked_sub(op.item_rank())?];
    if !matches!(first.dtype, DType::F32 | DType::F64) || inputs.iter().any(|x| x.dtype != first.dtype) {
        return None;
    }
    let items: Vec<&[usize]> = inputs.iter().map(|x| x.shape.strip_prefix(batch)).collect::<Option<_>>()?;
    let are_factors = |lu: &[usize], a: &[usize]| matches!(*a, [m, n] if m == n && lu == [n + 1, n]);
    let item: &[usize] = match (op, &items[..]) {
        (Numerical::Fft { .. }, &[&[n], im]) if im == [n] => &[2, n],
        (Numerical::Rfft, &[&[n]]) if n > 0 => &[2, n / 2 + 1],
        (Numerical::Irfft { len }, &[&[bins], im]) if im == [bins] && bins <= len / 2 + 1 => &[len],
        (Numerical::Cholesky, &[&[m, n]]) if m == n => &[n, n],
        (Numerical::SolveTriangular { .. }, &[a, &[rows, n]]) if a == [n, n] => &[rows, n],
        (Numerical::Lu, &[&[m, n]]) if m == n => &[n + 1, n],
        (Numerical::Solve { .. }, &[lu, &[rows, n], a]) if are_factors(lu, a) && a[0] == n => &[rows, n],
        (Numerical::Slogdet { .. }, &[lu, a]) if are_factors(lu, a) => &[2],
        (Numerical::Qr, &[&[m, n]]) => &[m.min(n) * (m + n)],
        (Numerical::Eigh, &[&[m, n]]) if m == n => &[n + n * n],
        (Numerical::Svd, &[&[m, n]]) => &[m.min(n) * (m + 1 + n)],
        _ => return None,
    };
    Some(Type { shape: batch.iter().chain(item).copied().collect::<Dims>(), dtype: first.dtype })
}
