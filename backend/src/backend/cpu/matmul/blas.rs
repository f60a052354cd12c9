//! Hands f32 products to the system's CBLAS, which is loaded at run time so that building needs none.

use std::any::TypeId;
use std::ffi::{OsString, c_int};
use std::sync::LazyLock;

use libloading::Library;

use super::blocking::Problem;
use crate::error::{Error, Result};

const NAMES: &[&str] = &[
    "libopenblas.so.0",
    "libopenblas.so",
    "libmkl_rt.so.2",
    "libmkl_rt.so",
    "libopenblas.dylib",
    "libopenblas.dll",
    "mkl_rt.2.dll",
];
const ROW_MAJOR: c_int = 101;
const AS_IT_IS: c_int = 111;
const TRANSPOSED: c_int = 112;

/// `(order, transpose a, transpose b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)`
type Sgemm = unsafe extern "C" fn(
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    c_int,
    f32,
    *const f32,
    c_int,
    *const f32,
    c_int,
    f32,
    *mut f32,
    c_int,
);

static SGEMM: LazyLock<Result<(Library, Sgemm), String>> = LazyLock::new(|| {
    let names = std::env::var_os("SHAPEWISE_BLAS")
        .map_or_else(|| NAMES.iter().map(OsString::from).collect(), |name| vec![name]);
    let load = |name: &OsString| {
        // SAFETY: the library is one that the user chose by turning the feature on, and CBLAS fixes the signature.
        unsafe {
            let library = Library::new(name).ok()?;
            let sgemm = *library.get::<Sgemm>("cblas_sgemm").ok()?;
            Some((library, sgemm))
        }
    };
    names.iter().find_map(load).ok_or_else(|| {
        format!("the `blas` feature found no CBLAS among {names:?}; install OpenBLAS or MKL, or set SHAPEWISE_BLAS to its path")
    })
});

pub(super) struct Gemm {
    sgemm: Sgemm,
    sizes: [c_int; 3],
    /// `(whether transposed, leading dimension)`
    a: (c_int, c_int),
    b: (c_int, c_int),
}

impl Gemm {
    /// `None` for a type or for strides that BLAS does not take.
    pub fn new<T: 'static>(problem: Problem) -> Result<Option<Self>> {
        if TypeId::of::<T>() != TypeId::of::<f32>() {
            return Ok(None);
        }
        let sgemm = SGEMM.as_ref().map_err(Error::device)?.1;
        let Problem { rows, depth, cols, a, b, .. } = problem;
        let storage = |strides, rows: usize, cols: usize| match strides {
            (stride, 1) if stride >= cols as isize => Some((AS_IT_IS, c_int::try_from(stride).ok()?)),
            (1, stride) if stride >= rows as isize => Some((TRANSPOSED, c_int::try_from(stride).ok()?)),
            _ => None,
        };
        let fitted = || {
            let sizes = [rows.try_into().ok()?, cols.try_into().ok()?, depth.try_into().ok()?];
            Some(Self { sgemm, sizes, a: storage(a, rows, depth)?, b: storage(b, depth, cols)? })
        };
        Ok(fitted())
    }

    /// # Safety
    /// The matrices are those of the problem, and `c` is dense.
    pub unsafe fn run(&self, a: *const f32, b: *const f32, c: *mut f32) {
        let [m, n, k] = self.sizes;
        // SAFETY: the caller's. With a beta of 0, `c` is not read.
        unsafe {
            (self.sgemm)(ROW_MAJOR, self.a.0, self.b.0, m, n, k, 1.0, a, self.a.1, b, self.b.1, 0.0, c, n)
        }
    }
}
