//! Matrix products on hipBLAS, which has no epilogues.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::backend::gpu::Address;
use crate::backend::gpu::foreign::{
    self, Handle, WORKSPACE_BYTES, factor, functions, pointer, succeeded, symbol, type_number,
};
use crate::backend::gpu::product::{Gemm, Prepared};
use crate::error::Result;
use crate::ir::DType;

const AS_IT_IS: c_int = 111;
const TRANSPOSED: c_int = 112;
const COMPUTE_32F: c_int = 2;
const COMPUTE_64F: c_int = 7;
const DEFAULT_ALGORITHM: c_int = 160;
const ATOMICS_NOT_ALLOWED: c_int = 0;

functions! {
    struct Functions {
        Create(*mut Handle);
        SetStream(Handle, Handle);
        SetAtomicsMode(Handle, c_int);
    }
}

/// Each matrix comes with its type, its leading dimension and its batch stride.
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const c_void, Handle, c_int, c_int, i64, Handle, c_int, c_int, i64,
    *const c_void, Handle, c_int, c_int, i64,
    c_int, c_int, c_int,
) -> c_int;

/// On a GPU that it has no kernels for, such as most integrated ones, it aborts the process. Their files are named
/// after the architectures. Where those cannot be found, it is trusted.
pub(super) fn supports(library: &'static Library, architecture: &str) -> bool {
    let beside_rocblas =
        foreign::file_of(library, "rocblas_set_workspace").map(|file| file.with_file_name("rocblas"));
    let folder = std::env::var_os("ROCBLAS_TENSILE_LIBPATH").map(PathBuf::from).or(beside_rocblas);
    let name = architecture.split(':').next().unwrap_or(architecture);
    // Distributions put a folder for the version in between.
    folder.filter(|folder| folder.is_dir()).is_none_or(|folder| mentions(&folder, name, 3))
}

/// Whether the name of anything up to `depth` levels below `folder` has `word` in it.
fn mentions(folder: &Path, word: &str, depth: usize) -> bool {
    folder.read_dir().into_iter().flatten().flatten().any(|entry| {
        entry.file_name().to_string_lossy().contains(word)
            || (depth > 1 && mentions(&entry.path(), word, depth - 1))
    })
}

#[derive(Clone, Copy)]
pub(super) struct Hipblas {
    handle: Handle,
    multiply: Multiply,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Hipblas {}

impl Hipblas {
    /// # Safety
    /// `library` is hipBLAS 2 or 3, the driver of `stream` is entered, and `workspace` has `WORKSPACE_BYTES`.
    pub unsafe fn new(library: &'static Library, stream: Handle, workspace: Address) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the caller's. Version 2 has this signature under the longer name, and version 3 under the shorter.
        unsafe {
            let functions = Functions::load(library, "hipblas")?;
            let multiply = symbol(library, "hipblasGemmStridedBatchedEx_v2")
                .or_else(|_| symbol(library, "hipblasGemmStridedBatchedEx"))?;
            succeeded("hipBLAS", (functions.Create)(&raw mut handle))?;
            succeeded("hipBLAS", (functions.SetStream)(handle, stream))?;
            // Left to itself it replaces its scratch memory as it goes, which recorded graphs would still use.
            // Version 2 lacks the call, but its handle is that of rocBLAS.
            let set_workspace: unsafe extern "C" fn(Handle, Handle, usize) -> c_int =
                symbol(library, "hipblasSetWorkspace")
                    .or_else(|_| symbol(library, "rocblas_set_workspace"))?;
            succeeded("hipBLAS", set_workspace(handle, pointer(workspace), WORKSPACE_BYTES))?;
            // So that a run always gives the same bits.
            succeeded("hipBLAS", (functions.SetAtomicsMode)(handle, ATOMICS_NOT_ALLOWED))?;
            Ok(Self { handle, multiply })
        }
    }

    pub fn prepare(self, gemm: Gemm) -> Option<Box<dyn Prepared>> {
        (!gemm.bias && !gemm.residual && gemm.gelu.is_none()).then(|| Box::new((self, gemm)) as _)
    }
}

impl Prepared for (Hipblas, Gemm) {
    fn library(&self) -> &'static str {
        "hipBLAS"
    }

    unsafe fn run(&mut self, operands: &[Address]) -> Result<()> {
        let (Hipblas { handle, multiply }, Gemm { input, output, m, n, k, batches, a, b, .. }) = *self;
        let [how_a, how_b] = [a, b].map(|stored| if stored.transposed { TRANSPOSED } else { AS_IT_IS });
        let compute = if output == DType::F64 { COMPUTE_64F } else { COMPUTE_32F };
        #[rustfmt::skip]
        // SAFETY: the caller's.
        let status = unsafe {
            multiply(
                handle, how_a, how_b, m, n, k,
                factor(true, output),
                pointer(operands[0]), type_number(input), a.leading, a.batch_stride,
                pointer(operands[1]), type_number(input), b.leading, b.batch_stride,
                factor(false, output),
                pointer(operands[2]), type_number(output), m, i64::from(m) * i64::from(n),
                batches, compute, DEFAULT_ALGORITHM,
            )
        };
        succeeded("hipBLAS", status)
    }
}
