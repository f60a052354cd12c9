//! The gradients of FFTs and factorizations. Each is a formula in ops that have gradients themselves.

use crate::graph::Node;
use crate::ir::{Numerical, Op};

/// As `rules::gradient`. Where the inputs' gradients share work, the compiler merges it.
pub(super) fn gradient(op: Numerical, y: &Node, inputs: &[&Node], which: usize, dy: &Node) -> Node {
    let x = inputs[which];
    let len = x.shape()[x.rank() - 1];
    match op {
        Numerical::Fft { inverse } => Node::fft(&dy.complex_parts(), !inverse)[which].clone(),
        Numerical::Rfft => Node::irfft(&dy.complex_parts().map(|part| part.div(copies(&part, len))), len),
        Numerical::Irfft { len: samples } => {
            let part = dy.rfft()[which].narrow(x.rank() - 1, 0, len);
            part.mul(copies(&part, samples))
        }
        Numerical::Cholesky => cholesky(y, dy),
        Numerical::SolveTriangular { upper, transposed } => {
            let adjoint = Numerical::SolveTriangular { upper, transposed: !transposed };
            let d_rows = Node::numerical(adjoint, &[inputs[0], dy]);
            if which == 1 { d_rows } else { solved_matrix(y, &d_rows, transposed).triangle(!upper, 0) }
        }
        Numerical::Solve { transposed } => {
            let adjoint = Numerical::Solve { transposed: !transposed };
            let d_rows = Node::numerical(adjoint, &[inputs[0], dy, inputs[2]]);
            if which == 1 { d_rows } else { solved_matrix(y, &d_rows, transposed) }
        }
        Numerical::Slogdet { must_be_positive } => {
            // The solutions for the rows of the identity are the rows of A⁻ᵀ.
            let solve = Numerical::Solve { transposed: false };
            let [_, mut d_log] = dy.slogdet_parts();
            if must_be_positive {
                // The sign is 1. Reading it makes the gradient fail where the value does, and so refuses a step.
                let [sign, _] = y.slogdet_parts();
                d_log = d_log.mul(sign.then(Op::Detach));
            }
            Node::numerical(solve, &[inputs[0], &x.identity_like(), x])
                .mul(d_log.reshape(&[d_log.shape(), &[1, 1]].concat()))
        }
        Numerical::Qr => qr(x, y.qr_parts(x), dy.qr_parts(x)),
        Numerical::Eigh => eigh(y.eigh_parts(x), dy.eigh_parts(x)),
        Numerical::Svd => svd(x, y.svd_parts(x), dy.svd_parts(x)),
        Numerical::Lu => unreachable!("its input is detached, and the ops that read it take the matrix too"),
    }
}

/// How often each of `bins` comes up in the whole spectrum of `len` real values: twice, unless it is its own mirror image.
fn copies(bins: &Node, len: usize) -> Node {
    let bin = bins.positions(bins.rank() - 1);
    let is_mirrored = bin.gt(0.0).min(bin.lt(len.div_ceil(2) as f64));
    is_mirrored.cast(bins.dtype()).add(1.0)
}

/// `[.., n]` as `[.., 1, n]`.
fn as_row(vector: &Node) -> Node {
    vector.unsqueeze(vector.rank() - 1)
}

/// `-db xᵀ` for each solution `x` of `A x = b`, summed.
fn solved_matrix(solutions: &Node, d_rows: &Node, transposed: bool) -> Node {
    let (left, right) = if transposed { (solutions, d_rows) } else { (d_rows, solutions) };
    left.t().matmul(right).neg()
}

/// The symmetric matrix that has this one's lower triangle.
fn mirrored(matrix: &Node) -> Node {
    let [rows, cols] = [2, 1].map(|back| matrix.positions(matrix.rank() - back));
    cols.le(rows).select(matrix, &matrix.t())
}

/// `L⁻ᵀ mirrored(Lᵀ dL) L⁻¹ / 2`, which is symmetric.
fn cholesky(l: &Node, dl: &Node) -> Node {
    let middle = mirrored(&l.t().matmul(dl)).mul(0.5);
    middle.over_triangle(l, false, false).t().over_triangle(l, false, false)
}

fn qr(a: &Node, [q, r]: [Node; 2], [dq, dr]: [Node; 2]) -> Node {
    let of_tall = |r: &Node, dq: &Node, dr: &Node| {
        let middle = mirrored(&r.matmul(&dr.t()).sub(dq.t().matmul(&q)));
        dq.add(q.matmul(&middle)).over_triangle(r, true, true)
    };
    let last = a.rank() - 1;
    let (m, n) = (a.shape()[last - 1], a.shape()[last]);
    if m >= n {
        return of_tall(&r, &dq, &dr);
    }
    // The square on the left decides Q, and the rest of R is Qᵀ times the rest of A.
    let square = |x: &Node| x.narrow(last, 0, m);
    let rest = |x: &Node| x.narrow(last, m, n - m);
    let dq = dq.add(rest(a).matmul(&rest(&dr).t()));
    Node::concat(&[&of_tall(&square(&r), &dq, &square(&dr)), &q.matmul(&rest(&dr))], last)
}

/// A quotient in which 0 / 0 is 0. Vectors that the loss does not use then do no harm where their values repeat, or are 0.
fn quotient(numerator: &Node, divisor: &Node) -> Node {
    numerator.div(divisor.except_where(&divisor.eq(0.0).min(numerator.eq(0.0)), 1.0))
}

/// `V (diag(dw) + skew(Vᵀ dV) / (w[j] - w[i])) Vᵀ`, which is symmetric.
fn eigh([values, vectors]: [Node; 2], [d_values, d_vectors]: [Node; 2]) -> Node {
    let turn = vectors.t().matmul(&d_vectors);
    let values = as_row(&values);
    let off_diagonal = quotient(&turn.sub(turn.t()).mul(0.5), &values.sub(values.t()));
    let middle = turn.is_diagonal().select(&as_row(&d_values), &off_diagonal);
    vectors.matmul(&middle).matmul(&vectors.t())
}

fn svd(a: &Node, [u, s, vt]: [Node; 3], [du, ds, dvt]: [Node; 3]) -> Node {
    let (left, right) = (u.t().matmul(&du), vt.matmul(&dvt.t()));
    let s = as_row(&s);
    let turn = left.sub(left.t()).mul(&s).add(s.t().mul(right.sub(right.t())));
    let off_diagonal = quotient(&turn, &s.sub(s.t()).mul(s.add(s.t())));
    let middle = turn.is_diagonal().select(&as_row(&ds), &off_diagonal);
    // The vectors of the longer side can also turn out of the space that they span.
    let (m, n) = (a.shape()[a.rank() - 2], a.shape()[a.rank() - 1]);
    if m > n {
        u.matmul(&middle).add(quotient(&du.sub(u.matmul(&left)), &s)).matmul(&vt)
    } else if m < n {
        u.matmul(&middle.matmul(&vt).add(quotient(&dvt.sub(right.t().matmul(&vt)), &s.t())))
    } else {
        u.matmul(&middle).matmul(&vt)
    }
}
