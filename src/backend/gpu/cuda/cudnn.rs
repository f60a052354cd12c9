//! The forward pass of a convolution on cuDNN.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnDataType_t::CUDNN_DATA_FLOAT as F32;
use cudarc::cudnn::sys::{
    self, cudnnConvolutionFwdAlgo_t as Algorithm, cudnnMathType_t as Math, cudnnStatus_t,
};

use super::toolkit::Machine;
use crate::backend::gpu::Address;
use crate::backend::gpu::driver::Owned;
use crate::backend::gpu::foreign::{Handle, WORKSPACE_BYTES, factor, library, pointer, succeeded};
use crate::backend::gpu::product::{Convolution, Prepared};
use crate::error::{Error, Result};
use crate::ir::DType;

/// It may rank each with tensor cores and without.
const ALGORITHMS: usize = 2 * Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_COUNT as usize;
/// The faster algorithms load whole vectors.
const ALIGNMENT: u64 = 16;

fn check(status: cudnnStatus_t) -> Result<()> {
    succeeded("cuDNN", status as i32)
}

#[derive(Clone, Copy)]
pub(super) struct Cudnn {
    handle: sys::cudnnHandle_t,
    workspace: Address,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Cudnn {}

impl Cudnn {
    /// `None` if version 9 is not installed whole, or does not support the driver or the GPU.
    ///
    /// # Safety
    /// The driver of `stream` is entered, and `workspace` has `WORKSPACE_BYTES`.
    pub unsafe fn new(machine: Machine, stream: Handle, workspace: Address) -> Option<Self> {
        let mut handle = null_mut();
        // It loads its parts as it needs them, and aborts the process if one is missing.
        let has = |name: String| library([name]).is_some();
        // SAFETY: the caller's, and the library is there.
        let is_ready = unsafe {
            ["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"]
                .iter()
                .all(|part| has(format!("libcudnn_{part}.so.9")))
                && sys::is_culib_present()
                && machine.versions().contains(&(sys::cudnnGetCudartVersion() as i32 / 1000))
                && has(format!("libcublasLt.so.{}", sys::cudnnGetCudartVersion() / 1000))
                && check(sys::cudnnCreate(&raw mut handle)).is_ok()
                && check(sys::cudnnSetStream(handle, stream.cast())).is_ok()
        };
        is_ready.then_some(Self { handle, workspace })
    }

    pub fn prepare(self, of: &Convolution, tf32: bool) -> Result<Box<dyn Prepared>> {
        let &Convolution { sizes, filters, groups, kernel, step, padding, dilation, windows: [down, across] } =
            of;
        let mut ranked = [MaybeUninit::<sys::cudnnConvolutionFwdAlgoPerf_t>::zeroed(); ALGORITHMS];
        // SAFETY: each descriptor is set after it is made, and only the entries of `ranked` are read that were found.
        unsafe {
            let tensor = |[n, c, h, w]: [i32; 4]| {
                let tensor = Owned::new(
                    |to| check(sys::cudnnCreateTensorDescriptor(to)),
                    |raw| sys::cudnnDestroyTensorDescriptor(raw),
                )?;
                check(sys::cudnnSetTensor4dDescriptorEx(tensor.raw, F32, n, c, h, w, c * h * w, h * w, w, 1))
                    .map(|()| tensor)
            };
            let x = tensor(sizes)?;
            let y = tensor([sizes[0], filters, down, across])?;
            let w = Owned::new(
                |to| check(sys::cudnnCreateFilterDescriptor(to)),
                |raw| sys::cudnnDestroyFilterDescriptor(raw),
            )?;
            let format = sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW;
            check(sys::cudnnSetFilter4dDescriptor(
                w.raw,
                F32,
                format,
                filters,
                sizes[1] / groups,
                kernel[0],
                kernel[1],
            ))?;
            let how = Owned::new(
                |to| check(sys::cudnnCreateConvolutionDescriptor(to)),
                |raw| sys::cudnnDestroyConvolutionDescriptor(raw),
            )?;
            let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
            check(sys::cudnnSetConvolution2dDescriptor(
                how.raw,
                padding[0],
                padding[1],
                step[0],
                step[1],
                dilation[0],
                dilation[1],
                mode,
                F32,
            ))?;
            check(sys::cudnnSetConvolutionGroupCount(how.raw, groups))?;
            // Its default is to round to TF32.
            check(sys::cudnnSetConvolutionMathType(
                how.raw,
                if tf32 { Math::CUDNN_DEFAULT_MATH } else { Math::CUDNN_FMA_MATH },
            ))?;

            let mut found = 0;
            let most = ALGORITHMS as i32;
            let to = ranked.as_mut_ptr().cast();
            check(sys::cudnnGetConvolutionForwardAlgorithm_v7(
                self.handle,
                x.raw,
                w.raw,
                how.raw,
                y.raw,
                most,
                &raw mut found,
                to,
            ))?;
            // An entry's own figure may be for another type of math.
            let fits = |&algorithm: &Algorithm| {
                let mut bytes = 0;
                let status = sys::cudnnGetConvolutionForwardWorkspaceSize(
                    self.handle,
                    x.raw,
                    w.raw,
                    how.raw,
                    y.raw,
                    algorithm,
                    &raw mut bytes,
                );
                check(status).is_ok() && bytes <= WORKSPACE_BYTES
            };
            let entries = ranked.iter().take(found as usize).map(|entry| entry.assume_init());
            let mut usable =
                entries.filter(|entry| check(entry.status).is_ok()).map(|entry| entry.algo).filter(fits);
            // Transforms spread a NaN beyond its windows, and round far more.
            let plain = Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
            let fastest =
                usable.clone().find(|&algorithm| algorithm <= Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_DIRECT);
            match fastest.zip(usable.find(|&algorithm| algorithm == plain)) {
                Some((aligned, unaligned)) => {
                    Ok(Box::new(Forward { cudnn: self, x, w, y, how, aligned, unaligned }))
                }
                None => Err(Error::device(format!("cuDNN has no algorithm for {of:?}"))),
            }
        }
    }
}

struct Forward {
    cudnn: Cudnn,
    x: Owned<sys::cudnnTensorStruct>,
    w: Owned<sys::cudnnFilterStruct>,
    y: Owned<sys::cudnnTensorStruct>,
    how: Owned<sys::cudnnConvolutionStruct>,
    aligned: Algorithm,
    unaligned: Algorithm,
}

impl Prepared for Forward {
    fn library(&self) -> &'static str {
        "cuDNN"
    }

    unsafe fn run(&mut self, operands: &[Address]) -> Result<()> {
        let is_aligned = operands.iter().all(|address| address.is_multiple_of(ALIGNMENT));
        let [x, w, y] = [0, 1, 2].map(|at| pointer(operands[at]));
        // SAFETY: the caller's.
        check(unsafe {
            sys::cudnnConvolutionForward(
                self.cudnn.handle,
                factor(true, DType::F32),
                self.x.raw,
                x,
                self.w.raw,
                w,
                self.how.raw,
                if is_aligned { self.aligned } else { self.unaligned },
                pointer(self.cudnn.workspace),
                WORKSPACE_BYTES,
                factor(false, DType::F32),
                self.y.raw,
                y,
            )
        })
    }
}
