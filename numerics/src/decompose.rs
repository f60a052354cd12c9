//! The decompositions with orthogonal factors: QR, the symmetric eigenproblem and the SVD.
//!
//! All work in f64. faer's QR, which its SVD uses too, drops what is left of a column below `16 rows eps` of its norm, and in
//! f32 that would be a real part of a tall matrix. Each fixes the signs that its mathematics leaves open, so that every device
//! and both precisions agree.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch as reflections_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as apply_reflections,
};
use faer::linalg::qr::no_pivoting::factor::{qr_in_place, qr_in_place_scratch, recommended_block_size};
use faer::linalg::svd::{self, ComputeSvdVectors::Thin, SvdParams};
use faer::prelude::default;
use faer::{ColMut, Conj, Mat, Par, Spec};

use crate::matrix::{Element, Outcome, Part, load, store};

/// The diagonal of `R` is not negative.
pub(crate) fn qr<T: Element>(a: &[T], n: usize, result: &mut [T]) -> Outcome {
    let (mut a, scale) = normalized(a, n, Part::All)?;
    let m = a.nrows();
    let k = m.min(n);
    let block = recommended_block_size::<f64>(m, n);
    let scratch = qr_in_place_scratch::<f64>(m, n, block, Par::Seq, default());
    let mut memory = MemBuffer::new(scratch.or(reflections_scratch::<f64>(m, block, k)));
    let stack = MemStack::new(&mut memory);
    let mut coefficients = Mat::zeros(block, k);
    qr_in_place(a.as_mut(), coefficients.as_mut(), Par::Seq, stack, default());

    // `a` now has R on and above its diagonal, and the reflections below.
    let mut r = Mat::from_fn(k, n, |row, col| if row <= col { a[(row, col)] * scale } else { 0.0 });
    let mut q = Mat::identity(m, k);
    apply_reflections(a.get(.., ..k), coefficients.as_ref(), Conj::No, q.as_mut(), Par::Seq, stack);
    for at in 0..k {
        if r[(at, at)] < 0.0 {
            negate(q.col_mut(at));
            negate(r.row_mut(at).transpose_mut());
        }
    }
    let rest = store(q.as_ref(), Part::All, result);
    store(r.as_ref(), Part::All, rest);
    Ok(())
}

/// The eigenvalues ascend, and the largest element of each vector is positive.
pub(crate) fn eigh<T: Element>(a: &[T], n: usize, result: &mut [T]) -> Outcome {
    let (a, scale) = normalized(a, n, Part::Lower)?;
    let (mut values, mut vectors) = (Diag::zeros(n), Mat::zeros(n, n));
    let scratch = self_adjoint_evd_scratch::<f64>(n, ComputeEigenvectors::Yes, Par::Seq, default());
    let mut memory = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut memory);
    self_adjoint_evd(a.as_ref(), values.as_mut(), Some(vectors.as_mut()), Par::Seq, stack, default())
        .map_err(|_| "has eigenvalues that the iteration did not converge on")?;
    for at in 0..n {
        values[at] *= scale;
        if largest(vectors.col_as_slice(at)) < 0.0 {
            negate(vectors.col_mut(at));
        }
    }
    let rest = store(values.column_vector().as_mat(), Part::All, result);
    store(vectors.as_ref(), Part::All, rest);
    Ok(())
}

/// The singular values descend, and the largest element of each column of `U` is positive.
pub(crate) fn svd<T: Element>(a: &[T], n: usize, result: &mut [T]) -> Outcome {
    let (a, scale) = normalized(a, n, Part::All)?;
    let m = a.nrows();
    let k = m.min(n);
    let (mut u, mut values, mut v) = (Mat::zeros(m, k), Diag::zeros(k), Mat::zeros(n, k));
    // QR iteration at every size. faer's divide and conquer is off by up to 0.5% on some matrices of low rank.
    let mut params: Spec<SvdParams, f64> = default();
    params.recursion_threshold = usize::MAX;
    let mut memory = MemBuffer::new(svd::svd_scratch::<f64>(m, n, Thin, Thin, Par::Seq, params));
    let stack = MemStack::new(&mut memory);
    svd::svd(a.as_ref(), values.as_mut(), Some(u.as_mut()), Some(v.as_mut()), Par::Seq, stack, params)
        .map_err(|_| "has singular values that the iteration did not converge on")?;
    for at in 0..k {
        values[at] *= scale;
        if largest(u.col_as_slice(at)) < 0.0 {
            negate(u.col_mut(at));
            negate(v.col_mut(at));
        }
    }
    let rest = store(u.as_ref(), Part::All, result);
    let rest = store(values.column_vector().as_mat(), Part::All, rest);
    store(v.transpose(), Part::All, rest);
    Ok(())
}

/// The matrix over a scale that brings its largest element near 1, and that scale, which is a power of 2 and so rounds nothing.
///
/// Some of faer's tolerances are absolute. Far from 1, it fails to converge, or gives wrong vectors.
fn normalized<T: Element>(values: &[T], cols: usize, part: Part) -> Outcome<(Mat<f64>, f64)> {
    const EXPONENT_BITS: u64 = 0x7ff << 52;
    let mut matrix = load::<T, f64>(values, cols, part)?;
    let scale = f64::from_bits(matrix.norm_max().max(f64::MIN_POSITIVE).to_bits() & EXPONENT_BITS);
    for col in 0..cols {
        for value in matrix.col_as_slice_mut(col) {
            *value /= scale;
        }
    }
    Ok((matrix, scale))
}

/// The element of the greatest magnitude. Of those that tie up to rounding, as in a symmetric problem, it is the first.
fn largest(vector: &[f64]) -> f64 {
    let magnitude = vector.iter().fold(0.0, |most, value| value.abs().max(most));
    vector.iter().copied().find(|value| value.abs() >= magnitude * (1.0 - 1e-6)).unwrap_or(0.0)
}

fn negate(vector: ColMut<f64>) {
    for value in vector.iter_mut() {
        // A zero stays positive.
        *value = 0.0 - *value;
    }
}
