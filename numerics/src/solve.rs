//! The Cholesky and LU factorizations, and the solves and determinants that follow from triangles.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{LltError, cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::lu::partial_pivoting::factor::{lu_in_place, lu_in_place_scratch};
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_unit_lower_triangular_in_place,
    solve_unit_upper_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::prelude::default;
use faer::{MatMut, MatRef, Par};

use crate::matrix::{Element, Outcome, Part, load, store};

pub(crate) fn cholesky<T: Element>(a: &[T], n: usize, result: &mut [T]) -> Outcome {
    let mut factor = load::<T, T>(a, n, Part::Lower)?;
    let mut memory = MemBuffer::new(cholesky_in_place_scratch::<T>(n, Par::Seq, default()));
    let outcome =
        cholesky_in_place(factor.as_mut(), default(), Par::Seq, MemStack::new(&mut memory), default());
    if let Err(LltError::NonPositivePivot { index }) = outcome {
        return Err(format!(
            "is not positive definite: its leading minor of order {} is not positive; \
             if that comes from rounding, add a little to its diagonal, or use f64",
            index + 1
        ));
    }
    store(factor.as_ref(), Part::Lower, result);
    Ok(())
}

/// A singular matrix is no error yet. It leaves a 0 on the diagonal, after which the factors mean nothing.
pub(crate) fn lu<T: Element>(a: &[T], n: usize, result: &mut [T]) -> Outcome {
    let mut factors = load::<T, T>(a, n, Part::All)?;
    let (mut order, mut inverse_order) = (vec![0usize; n], vec![0usize; n]);
    let mut memory = MemBuffer::new(lu_in_place_scratch::<usize, T>(n, n, Par::Seq, default()));
    let stack = MemStack::new(&mut memory);
    lu_in_place(factors.as_mut(), &mut order, &mut inverse_order, Par::Seq, stack, default());
    for (place, row) in store(factors.as_ref(), Part::All, result).iter_mut().zip(order) {
        *place = T::rounded(row as f64);
    }
    Ok(())
}

/// The result of `lu`, as the factors and the order of the rows.
fn unpacked<T: Element>(lu: &[T], n: usize) -> (MatRef<'_, T>, Vec<usize>) {
    let (factors, order) = lu.split_at(n * n);
    (MatRef::from_row_major_slice(factors, n, n), order.iter().map(|&row| row.into() as usize).collect())
}

fn diagonal<T: Element>(matrix: MatRef<'_, T>) -> impl Iterator<Item = f64> {
    (0..matrix.nrows()).map(move |at| matrix[(at, at)].into())
}

/// Rows of `n` as the columns of a matrix, which is how faer takes right-hand sides.
fn as_columns<T>(rows: &mut [T], n: usize) -> MatMut<'_, T> {
    let count = rows.len() / n;
    MatMut::from_column_major_slice_mut(rows, n, count)
}

pub(crate) fn with_triangle<T: Element>(
    a: &[T],
    n: usize,
    upper: bool,
    transposed: bool,
    b: &[T],
    x: &mut [T],
) -> Outcome {
    let a = MatRef::from_row_major_slice(a, n, n);
    if let Some(at) = diagonal(a).position(|value| value == 0.0) {
        return Err(format!("is singular: it is triangular, and its diagonal is 0 in row {at}"));
    }
    let a = if transposed { a.transpose() } else { a };
    x.copy_from_slice(b);
    if upper == transposed {
        solve_lower_triangular_in_place(a, as_columns(x, n), Par::Seq);
    } else {
        solve_upper_triangular_in_place(a, as_columns(x, n), Par::Seq);
    }
    Ok(())
}

pub(crate) fn with_lu<T: Element>(lu: &[T], n: usize, transposed: bool, b: &[T], x: &mut [T]) -> Outcome {
    let (factors, order) = unpacked(lu, n);
    if let Some(at) = diagonal(factors).position(|pivot| pivot == 0.0) {
        return Err(format!(
            "is singular, and so has no inverse: elimination leaves no pivot in column {at}"
        ));
    }
    if transposed {
        // Aᵀ = Uᵀ Lᵀ P
        let mut permuted = b.to_vec();
        solve_lower_triangular_in_place(factors.transpose(), as_columns(&mut permuted, n), Par::Seq);
        solve_unit_upper_triangular_in_place(factors.transpose(), as_columns(&mut permuted, n), Par::Seq);
        for (x, permuted) in x.chunks_exact_mut(n).zip(permuted.chunks_exact(n)) {
            for (&row, &value) in order.iter().zip(permuted) {
                x[row] = value;
            }
        }
    } else {
        for (x, b) in x.chunks_exact_mut(n).zip(b.chunks_exact(n)) {
            for (&row, value) in order.iter().zip(x) {
                *value = b[row];
            }
        }
        solve_unit_lower_triangular_in_place(factors, as_columns(x, n), Par::Seq);
        solve_upper_triangular_in_place(factors, as_columns(x, n), Par::Seq);
    }
    Ok(())
}

pub(crate) fn slogdet<T: Element>(lu: &[T], n: usize, must_be_positive: bool, result: &mut [T]) -> Outcome {
    let (factors, order) = unpacked(lu, n);
    let (sign, log) = if diagonal(factors).any(|pivot| pivot == 0.0) {
        (0.0, f64::NEG_INFINITY)
    } else {
        let sign = diagonal(factors).map(f64::signum).product::<f64>() * sign_of_permutation(order);
        (sign, diagonal(factors).map(|pivot| pivot.abs().ln()).sum())
    };
    if must_be_positive && sign <= 0.0 {
        let cause = if sign == 0.0 { "is singular" } else { "has a negative determinant" };
        return Err(format!("{cause}; `slogdet` takes any sign"));
    }
    result.copy_from_slice(&[sign, log].map(T::rounded));
    Ok(())
}

/// Each swap that it takes to sort it changes the sign.
fn sign_of_permutation(mut order: Vec<usize>) -> f64 {
    let mut sign = 1.0;
    for at in 0..order.len() {
        while order[at] != at {
            let home = order[at];
            order.swap(at, home);
            sign = -sign;
        }
    }
    sign
}
