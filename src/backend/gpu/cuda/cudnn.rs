//! A convolution and its gradients on cuDNN, with the channels last.
//!
//! It uses the algorithms that are plain sums with no atomics. Transforms would spread a NaN beyond its windows and round
//! far more, and atomics would give other bits on each run.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnConvolutionBwdDataAlgo_t::CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 as OF_INPUT;
use cudarc::cudnn::sys::cudnnConvolutionBwdFilterAlgo_t::CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 as OF_FILTERS;
use cudarc::cudnn::sys::cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM as FORWARD;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use cudarc::cudnn::sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
use cudarc::cudnn::sys::{self, cudnnMathType_t as Math, cudnnStatus_t};

use super::toolkit::Machine;
use crate::backend::gpu::Address;
use crate::backend::gpu::driver::Owned;
use crate::backend::gpu::foreign::{Handle, factor, library, pointer, succeeded};
use crate::backend::gpu::product::{Convolution, Prepared};
use crate::error::Result;
use crate::ir::{ConvPass, DType};

const NOT_SUPPORTED: Range<i32> = 3000..4000;

fn check(status: cudnnStatus_t) -> Result<()> {
    succeeded("cuDNN", status as i32)
}

#[derive(Clone, Copy)]
pub(super) struct Cudnn {
    handle: sys::cudnnHandle_t,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Cudnn {}

impl Cudnn {
    /// `None` if version 9 is not installed whole, or does not support the driver.
    ///
    /// # Safety
    /// The driver of `stream` is entered.
    pub unsafe fn new(machine: Machine, stream: Handle) -> Result<Option<Self>> {
        let mut handle = null_mut();
        // It loads its parts as it needs them, and aborts the process if one is missing.
        let has = |name: String| library([name]).is_some();
        // SAFETY: the caller's, and the library is there.
        unsafe {
            let is_installed =
                ["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"]
                    .iter()
                    .all(|part| has(format!("libcudnn_{part}.so.9")))
                    && sys::is_culib_present()
                    && machine.versions().contains(&(sys::cudnnGetCudartVersion() as i32 / 1000))
                    && has(format!("libcublasLt.so.{}", sys::cudnnGetCudartVersion() / 1000));
            if !is_installed {
                return Ok(None);
            }
            check(sys::cudnnCreate(&raw mut handle))?;
            check(sys::cudnnSetStream(handle, stream.cast()))?;
        }
        Ok(Some(Self { handle }))
    }

    /// `None` if the algorithm does not take it.
    pub fn prepare(self, of: &Convolution, tf32: bool) -> Result<Option<Box<dyn Prepared>>> {
        let &Convolution { pass, dtype, sizes, filters, groups, kernel, step, padding, dilation, windows } =
            of;
        let (data, math) = match dtype {
            DType::BF16 => (CUDNN_DATA_BFLOAT16, Math::CUDNN_TENSOR_OP_MATH),
            // Its default is to round to TF32.
            _ if tf32 => (CUDNN_DATA_FLOAT, Math::CUDNN_DEFAULT_MATH),
            _ => (CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
        };
        let mut workspace_bytes = 0;
        // SAFETY: each descriptor is set after it is made, and only the size of the workspace is written.
        unsafe {
            let tensor = |[n, c, h, w]: [i32; 4]| {
                let tensor = Owned::new(
                    |to| check(sys::cudnnCreateTensorDescriptor(to)),
                    |raw| sys::cudnnDestroyTensorDescriptor(raw),
                )?;
                check(sys::cudnnSetTensor4dDescriptor(tensor.raw, CUDNN_TENSOR_NHWC, data, n, c, h, w))
                    .map(|()| tensor)
            };
            let x = tensor(sizes)?;
            let y = tensor([sizes[0], filters, windows[0], windows[1]])?;
            let w = Owned::new(
                |to| check(sys::cudnnCreateFilterDescriptor(to)),
                |raw| sys::cudnnDestroyFilterDescriptor(raw),
            )?;
            let channels = sizes[1] / groups;
            check(sys::cudnnSetFilter4dDescriptor(
                w.raw,
                data,
                CUDNN_TENSOR_NHWC,
                filters,
                channels,
                kernel[0],
                kernel[1],
            ))?;
            let how = Owned::new(
                |to| check(sys::cudnnCreateConvolutionDescriptor(to)),
                |raw| sys::cudnnDestroyConvolutionDescriptor(raw),
            )?;
            #[rustfmt::skip]
            check(sys::cudnnSetConvolution2dDescriptor(
                how.raw, padding[0], padding[1], step[0], step[1], dilation[0], dilation[1],
                sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT,
            ))?;
            check(sys::cudnnSetConvolutionGroupCount(how.raw, groups))?;
            check(sys::cudnnSetConvolutionMathType(how.raw, math))?;
            let (handle, bytes) = (self.handle, &raw mut workspace_bytes);
            #[rustfmt::skip]
            let status = match pass {
                ConvPass::Forward =>
                    sys::cudnnGetConvolutionForwardWorkspaceSize(handle, x.raw, w.raw, how.raw, y.raw, FORWARD, bytes),
                ConvPass::InputGrad =>
                    sys::cudnnGetConvolutionBackwardDataWorkspaceSize(handle, w.raw, y.raw, how.raw, x.raw, OF_INPUT, bytes),
                ConvPass::WeightGrad =>
                    sys::cudnnGetConvolutionBackwardFilterWorkspaceSize(handle, x.raw, y.raw, how.raw, w.raw, OF_FILTERS, bytes),
            };
            if NOT_SUPPORTED.contains(&(status as i32)) {
                return Ok(None);
            }
            check(status)
                .map(|()| Some(Box::new(Described { cudnn: self, pass, x, w, y, how, workspace_bytes }) as _))
        }
    }
}

struct Described {
    cudnn: Cudnn,
    pass: ConvPass,
    x: Owned<sys::cudnnTensorStruct>,
    w: Owned<sys::cudnnFilterStruct>,
    y: Owned<sys::cudnnTensorStruct>,
    how: Owned<sys::cudnnConvolutionStruct>,
    workspace_bytes: usize,
}

impl Prepared for Described {
    fn library(&self) -> &'static str {
        "cuDNN"
    }

    fn workspace_bytes(&self) -> Option<usize> {
        Some(self.workspace_bytes)
    }

    unsafe fn run(&mut self, operands: &[Address]) -> Result<()> {
        let [x, w, y, workspace] = [0, 1, 2, 3].map(|at| pointer(operands[at]));
        let [zero, one] = [false, true].map(|is_one| factor(is_one, DType::F32));
        let (handle, how, bytes) = (self.cudnn.handle, self.how.raw, self.workspace_bytes);
        let (of_x, of_w, of_y) = (self.x.raw, self.w.raw, self.y.raw);
        #[rustfmt::skip]
        // SAFETY: the caller's.
        let status = unsafe {
            match self.pass {
                ConvPass::Forward =>
                    sys::cudnnConvolutionForward(handle, one, of_x, x, of_w, w, how, FORWARD, workspace, bytes, zero, of_y, y),
                ConvPass::InputGrad =>
                    sys::cudnnConvolutionBackwardData(handle, one, of_w, w, of_y, y, how, OF_INPUT, workspace, bytes, zero, of_x, x),
                ConvPass::WeightGrad =>
                    sys::cudnnConvolutionBackwardFilter(handle, one, of_x, x, of_y, y, how, OF_FILTERS, workspace, bytes, zero, of_w, w),
            }
        };
        check(status)
    }
}
