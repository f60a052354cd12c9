//! The checks of FFTs, factorizations and solves.

use super::{Axes, Number, Size, Verdict, at_most, broadcast, equal, first, not_empty, unless};

/// Fewer `bins` than `len` real values have are fine: the higher frequencies are then zeros.
pub const fn irfft(bins: Size, len: Size) -> Verdict {
    let (Some(bins), Some(len)) = (bins, len) else {
        return first([not_empty("irfft", bins), not_empty("irfft", len)]);
    };
    first([
        not_empty("irfft", Some(bins)),
        not_empty("irfft", Some(len)),
        unless(
            bins <= len / 2 + 1,
            "# real values have at most # frequencies, but there are #",
            &[Number(len), Number(len / 2 + 1), Number(bins)],
        ),
    ])
}

pub const fn square(rows: Size, cols: Size) -> Verdict {
    equal(rows, cols, "the matrix must be square, but has # rows and # columns")
}

pub const fn tall(rows: Size, cols: Size) -> Verdict {
    at_most(cols, rows, "the matrix has # columns but only # rows: use `qr_wide` or `svd_wide`")
}

pub const fn wide(rows: Size, cols: Size) -> Verdict {
    at_most(rows, cols, "the matrix has # rows but only # columns: use `qr` or `svd`")
}

pub const fn equations(rows: Size, found: Size) -> Verdict {
    equal(rows, found, "cannot solve: the matrix has # rows, the right-hand side has #")
}

pub const fn solve(a: &Axes, b: &Axes) -> Verdict {
    let found = b.before(if matches!(b.rank(), Some(1)) { 0 } else { 1 });
    first([
        square(a.before(1).size, a.before(0).size),
        equations(a.before(1).size, found.size),
        broadcast(a.without_last(2), b.without_last(2)),
    ])
}
