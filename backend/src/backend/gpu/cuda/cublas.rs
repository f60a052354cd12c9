//! Matrix products on cuBLASLt, with their bias and residual, which have the type of the result, and with GELU.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::cublaslt::sys::cublasComputeType_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    self, cublasLtHandle_t as LtHandle, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulPreference_t as Preference, cublasLtMatrixLayout_t as Layout, cudaDataType_t,
};
use libloading::Library;

use super::toolkit::{Machine, Part};
use crate::backend::gpu::Address;
use crate::backend::gpu::driver::Owned;
use crate::backend::gpu::foreign::{Handle, WORKSPACE_BYTES, factor, functions, pointer, succeeded, symbol};
use crate::backend::gpu::generate::VECTOR_BYTES;
use crate::backend::gpu::product::{Gelu, Gemm, Prepared, Stored};
use crate::error::{Error, Result};
use crate::ir::DType;

/// No algorithm asks more of an address.
const BEST_ALIGNMENT: u64 = 256;
const NOT_SUPPORTED: c_int = 15;

functions! {
    struct Functions like sys::cublasLt {
        Create(*mut LtHandle);
        MatrixLayoutCreate(*mut Layout, cudaDataType_t, u64, u64, i64);
        MatrixLayoutDestroy(Layout);
        MatrixLayoutSetAttribute(Layout, sys::cublasLtMatrixLayoutAttribute_t, *const c_void, usize);
        MatmulDescCreate(*mut Operation, sys::cublasComputeType_t, cudaDataType_t);
        MatmulDescDestroy(Operation);
        MatmulDescSetAttribute(Operation, sys::cublasLtMatmulDescAttributes_t, *const c_void, usize);
        MatmulPreferenceCreate(*mut Preference);
        MatmulPreferenceDestroy(Preference);
        MatmulPreferenceSetAttribute(Preference, sys::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize);
        MatmulAlgoGetHeuristic(
            LtHandle, Operation, Layout, Layout, Layout, Layout, Preference,
            c_int, *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int
        );
        Matmul(
            LtHandle, Operation, *const c_void, *const c_void, Layout, *const c_void, Layout,
            *const c_void, *const c_void, Layout, *mut c_void, Layout,
            *const sys::cublasLtMatmulAlgo_t, *mut c_void, usize, sys::cudaStream_t
        );
    }
}

pub(super) fn library(machine: Machine) -> Result<&'static Library> {
    machine.load(Part::CublasLt, |library| {
        // SAFETY: that is its signature, and it needs no handle.
        let version = unsafe { symbol::<unsafe extern "C" fn() -> usize>(library, "cublasLtGetVersion")?() };
        Ok((version / 10_000) as i32)
    })
}

fn check(status: c_int) -> Result<()> {
    succeeded("cuBLASLt", status)
}

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F64 => cudaDataType_t::CUDA_R_64F,
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        _ => cudaDataType_t::CUDA_R_32F,
    }
}

fn epilogue(gemm: Gemm) -> sys::cublasLtEpilogue_t {
    use sys::cublasLtEpilogue_t::*;
    match (gemm.gelu, gemm.bias) {
        (None, false) => CUBLASLT_EPILOGUE_DEFAULT,
        (None, true) => CUBLASLT_EPILOGUE_BIAS,
        (Some(Gelu::Apply), false) => CUBLASLT_EPILOGUE_GELU,
        (Some(Gelu::Apply), true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        (Some(Gelu::ApplyAndKeepInput), false) => CUBLASLT_EPILOGUE_GELU_AUX,
        (Some(Gelu::ApplyAndKeepInput), true) => CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        (Some(Gelu::Gradient), _) => CUBLASLT_EPILOGUE_DGELU,
    }
}

/// That is cuBLASLt's word for GELU's input.
fn has_auxiliary(gemm: Gemm) -> bool {
    matches!(gemm.gelu, Some(Gelu::ApplyAndKeepInput | Gelu::Gradient))
}

/// # Safety
/// `setter` is for the kind of `object`, and the attribute has the type `V`.
unsafe fn set<T, A, V>(
    setter: unsafe extern "C" fn(*mut T, A, *const c_void, usize) -> c_int,
    object: &Owned<T>,
    attribute: A,
    value: V,
) -> Result<()> {
    // SAFETY: the caller's.
    check(unsafe { setter(object.raw, attribute, (&raw const value).cast(), size_of::<V>()) })
}

#[derive(Clone, Copy)]
pub(super) struct Cublas {
    functions: &'static Functions,
    handle: LtHandle,
    stream: Handle,
    workspace: Address,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Cublas {}

impl Cublas {
    /// # Safety
    /// `library` is cuBLASLt, the driver of `stream` is entered, and `workspace` has `WORKSPACE_BYTES`.
    pub unsafe fn new(library: &'static Library, stream: Handle, workspace: Address) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the caller's.
        unsafe {
            // As the handle, they are kept until the process ends.
            let functions = &*Box::leak(Box::new(Functions::load(library, "cublasLt")?));
            check((functions.Create)(&raw mut handle))?;
            Ok(Self { functions, handle, stream, workspace })
        }
    }

    /// `None` if it has no algorithm for it.
    pub fn prepare(self, gemm: Gemm, tf32: bool) -> Result<Option<Box<dyn Prepared>>> {
        let f = self.functions;
        let Gemm { input, output, m, n, k, a, b, .. } = gemm;
        let compute = match input {
            DType::F64 => CUBLAS_COMPUTE_64F,
            DType::F32 if tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        // SAFETY: each attribute has the type that cuBLASLt documents for it.
        unsafe {
            let layout = |dtype, rows: i32, cols: i32, stored: Stored| {
                let (rows, cols) = if stored.transposed { (cols, rows) } else { (rows, cols) };
                let layout = Owned::new(
                    |to| {
                        check((f.MatrixLayoutCreate)(
                            to,
                            data_type(dtype),
                            rows as u64,
                            cols as u64,
                            stored.leading.into(),
                        ))
                    },
                    move |layout| (f.MatrixLayoutDestroy)(layout),
                )?;
                if gemm.batches > 1 {
                    let setter = f.MatrixLayoutSetAttribute;
                    set(setter, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batches)?;
                    set(setter, &layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stored.batch_stride)?;
                }
                Ok::<_, Error>(layout)
            };
            let dense = Stored { transposed: false, leading: m, batch_stride: i64::from(m) * i64::from(n) };
            let layouts = [layout(input, m, k, a)?, layout(input, k, n, b)?, layout(output, m, n, dense)?];
            let operation = Owned::new(
                |to| check((f.MatmulDescCreate)(to, compute, data_type(output.wide()))),
                move |operation| (f.MatmulDescDestroy)(operation),
            )?;
            let setter = f.MatmulDescSetAttribute;
            set(setter, &operation, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.transposed))?;
            set(setter, &operation, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.transposed))?;
            set(setter, &operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue(gemm))?;
            if has_auxiliary(gemm) {
                set(setter, &operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, i64::from(m))?;
            }
            let mut matmul = Matmul { cublas: self, gemm, operation, layouts, algorithms: Vec::new() };
            // A slice can start anywhere, so only what works at any alignment is taken on. A bias is aligned to a vector, and
            // so is everything around GELU.
            let least = |dtype: DType| if gemm.gelu.is_some() { VECTOR_BYTES } else { dtype.size() } as u32;
            let [of_input, of_output] = [input, output].map(least);
            let aligned = self.workspace + VECTOR_BYTES as u64;
            matmul.set_epilogue_addresses(aligned, aligned)?;
            let algorithm = matmul.algorithm([
                of_input,
                of_input,
                of_output,
                of_output,
                VECTOR_BYTES as u32,
                VECTOR_BYTES as u32,
            ])?;
            Ok(algorithm.map(|_| Box::new(matmul) as _))
        }
    }
}

struct Matmul {
    cublas: Cublas,
    gemm: Gemm,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    /// By the alignments of `a`, `b`, the residual, the result, the bias and GELU's input.
    algorithms: Vec<([u32; 6], sys::cublasLtMatmulAlgo_t)>,
}

impl Matmul {
    fn set_epilogue_addresses(&mut self, bias: Address, auxiliary: Address) -> Result<()> {
        let setter = self.cublas.functions.MatmulDescSetAttribute;
        // SAFETY: the attributes are pointers, which are not followed yet.
        unsafe {
            if self.gemm.bias {
                set(setter, &self.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            if has_auxiliary(self.gemm) {
                set(setter, &self.operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, auxiliary)?;
            }
        }
        Ok(())
    }

    /// The heuristic has no preference for the epilogue's alignments: it reads the addresses that are set.
    fn algorithm(&mut self, alignments: [u32; 6]) -> Result<Option<sys::cublasLtMatmulAlgo_t>> {
        if let Some(&(_, algorithm)) = self.algorithms.iter().find(|(known, _)| *known == alignments) {
            return Ok(Some(algorithm));
        }
        let f = self.cublas.functions;
        let attributes = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.raw);
        let mut best = MaybeUninit::zeroed();
        let mut found = 0;
        // SAFETY: each attribute has the type that cuBLASLt documents for it, and `best` is read only once it is found.
        let algorithm = unsafe {
            let preference = Owned::new(
                |to| check((f.MatmulPreferenceCreate)(to)),
                move |preference| (f.MatmulPreferenceDestroy)(preference),
            )?;
            let setter = f.MatmulPreferenceSetAttribute;
            set(setter, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
            attributes
                .into_iter()
                .zip(alignments)
                .try_for_each(|(attribute, bytes)| set(setter, &preference, attribute, bytes))?;
            // Otherwise it may round the sum over each part of the depth to the type of the result.
            if self.gemm.output != self.gemm.output.wide() {
                let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
                set(setter, &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
            }
            let handle = self.cublas.handle;
            let operation = self.operation.raw;
            let status = (f.MatmulAlgoGetHeuristic)(
                handle,
                operation,
                a,
                b,
                c,
                c,
                preference.raw,
                1,
                best.as_mut_ptr(),
                &raw mut found,
            );
            if status == NOT_SUPPORTED || check(status).map(|()| found)? == 0 {
                return Ok(None);
            }
            best.assume_init().algo
        };
        self.algorithms.push((alignments, algorithm));
        Ok(Some(algorithm))
    }
}

impl Prepared for Matmul {
    fn library(&self) -> &'static str {
        "cuBLASLt"
    }

    unsafe fn run(&mut self, operands: &[Address]) -> Result<()> {
        let &[a, b, result, matrix, bias] = operands else { unreachable!("a gemm has five operands") };
        let residual = if self.gemm.residual { matrix } else { result };
        let alignments = [a, b, residual, result | bias, bias, matrix]
            .map(|address| 1 << (address | BEST_ALIGNMENT).trailing_zeros());
        self.set_epilogue_addresses(bias, matrix)?;
        let lacking = |gemm| Error::device(format!("cuBLASLt has no algorithm for {gemm:?}"));
        let algorithm = self.algorithm(alignments)?.ok_or_else(|| lacking(self.gemm))?;
        let Cublas { functions: f, handle, stream, workspace } = self.cublas;
        let [of_a, of_b, of_result] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the caller's, and the algorithm suits these alignments.
        unsafe {
            check((f.Matmul)(
                handle,
                self.operation.raw,
                factor(true, self.gemm.output),
                pointer(a),
                of_a,
                pointer(b),
                of_b,
                factor(self.gemm.residual, self.gemm.output),
                pointer(residual),
                of_result,
                pointer(result),
                of_result,
                &raw const algorithm,
                pointer(workspace),
                WORKSPACE_BYTES,
                stream.cast(),
            ))
        }
    }
}
