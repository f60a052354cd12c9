//! A convolution and its gradients on cuDNN, with the channels last.
//!
//! It uses the algorithms that are plain sums with no atomics. Transforms would spread a NaN beyond its windows and round
//! far more, and atomics would give other bits on each run.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnConvolutionBwdDataAlgo_t::CUDNN_CONVOLUTION_BWD_DATA_ALGO_1 as OF_INPUT;
use cudarc::cudnn::sys::cudnnConvolutionBwdFilterAlgo_t::CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1 as OF_FILTERS;
use cudarc::cudnn::sys::cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM as FORWARD;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use cudarc::cudnn::sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
use cudarc::cudnn::sys::{
    self, cudnnConvolutionDescriptor_t as How, cudnnDataType_t as DataType,
    cudnnFilterDescriptor_t as Filters, cudnnHandle_t as DnnHandle, cudnnMathType_t as Math,
    cudnnTensorDescriptor_t as Images, cudnnTensorFormat_t as Format,
};
use libloading::Library;

use super::toolkit::Machine;
use crate::backend::gpu::Address;
use crate::backend::gpu::driver::Owned;
use crate::backend::gpu::foreign::{self, Handle, factor, functions, pointer, succeeded, symbol};
use crate::backend::gpu::product::{Convolution, Prepared};
use crate::error::{Error, Result};
use crate::ir::{ConvPass, DType};

/// Other versions number their statuses otherwise, and may lack these functions.
const MAJOR: usize = 9;
/// It loads these as it needs them, and aborts the process if one is missing.
const PARTS: [&str; 6] =
    ["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"];
const NOT_SUPPORTED: Range<i32> = 3000..4000;
/// A workspace may always be this large. Beyond that, it may hold the operands twice over.
const SMALL_WORKSPACE_BYTES: usize = 256 << 20;

functions! {
    struct Functions like sys::cudnn {
        Create(*mut DnnHandle);
        SetStream(DnnHandle, sys::cudaStream_t);
        CreateTensorDescriptor(*mut Images);
        SetTensor4dDescriptor(Images, Format, DataType, c_int, c_int, c_int, c_int);
        DestroyTensorDescriptor(Images);
        CreateFilterDescriptor(*mut Filters);
        SetFilter4dDescriptor(Filters, DataType, Format, c_int, c_int, c_int, c_int);
        DestroyFilterDescriptor(Filters);
        CreateConvolutionDescriptor(*mut How);
        SetConvolution2dDescriptor(How, c_int, c_int, c_int, c_int, c_int, c_int, sys::cudnnConvolutionMode_t, DataType);
        SetConvolutionGroupCount(How, c_int);
        SetConvolutionMathType(How, Math);
        DestroyConvolutionDescriptor(How);
        GetConvolutionForwardWorkspaceSize(
            DnnHandle, Images, Filters, How, Images, sys::cudnnConvolutionFwdAlgo_t, *mut usize
        );
        GetConvolutionBackwardDataWorkspaceSize(
            DnnHandle, Filters, Images, How, Images, sys::cudnnConvolutionBwdDataAlgo_t, *mut usize
        );
        GetConvolutionBackwardFilterWorkspaceSize(
            DnnHandle, Images, Images, How, Filters, sys::cudnnConvolutionBwdFilterAlgo_t, *mut usize
        );
        ConvolutionForward(
            DnnHandle, *const c_void, Images, *const c_void, Filters, *const c_void, How,
            sys::cudnnConvolutionFwdAlgo_t, *mut c_void, usize, *const c_void, Images, *mut c_void
        );
        ConvolutionBackwardData(
            DnnHandle, *const c_void, Filters, *const c_void, Images, *const c_void, How,
            sys::cudnnConvolutionBwdDataAlgo_t, *mut c_void, usize, *const c_void, Images, *mut c_void
        );
        ConvolutionBackwardFilter(
            DnnHandle, *const c_void, Images, *const c_void, Images, *const c_void, How,
            sys::cudnnConvolutionBwdFilterAlgo_t, *mut c_void, usize, *const c_void, Filters, *mut c_void
        );
    }
}

fn check(status: c_int) -> Result<()> {
    succeeded("cuDNN", status)
}

/// `None` if no cuDNN is installed, and an error if none of those that are can be used.
pub(super) fn library(machine: Machine) -> Result<Option<&'static Library>> {
    let mut first_error = None;
    for file in ["libcudnn.so".to_owned(), format!("libcudnn.so.{MAJOR}")] {
        let Some(library) = foreign::library([file]) else { continue };
        match check_installation(library, machine) {
            Ok(()) => return Ok(Some(library)),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(None), Err)
}

fn check_installation(library: &'static Library, machine: Machine) -> Result<()> {
    // SAFETY: both functions have that signature in every version, and need no handle.
    let number = |name| unsafe { symbol::<unsafe extern "C" fn() -> usize>(library, name).map(|get| get()) };
    let version = number("cudnnGetVersion")?;
    // Version 8.9.7 is 8907, and 9.1.0 is 90100.
    let major = if version < 10_000 { version / 1000 } else { version / 10_000 };
    if major != MAJOR {
        return Err(Error::device(format!(
            "cuDNN is of version {major}; put version {MAJOR} on the library path"
        )));
    }
    let cuda = number("cudnnGetCudartVersion")? / 1000;
    if !machine.versions().contains(&(cuda as i32)) {
        let newest = *machine.versions().end();
        return Err(Error::device(format!(
            "cuDNN is for CUDA {cuda}; put that for CUDA {newest} on the library path"
        )));
    }
    let parts = PARTS.map(|part| format!("libcudnn_{part}.so.{MAJOR}"));
    for file in parts.into_iter().chain([format!("libcublasLt.so.{cuda}")]) {
        if foreign::library([file.clone()]).is_none() {
            return Err(Error::device(format!("cuDNN needs {file}; put it on the library path")));
        }
    }
    Ok(())
}

fn most_workspace_bytes(of: &Convolution) -> usize {
    let [images, channels, height, width] = of.sizes;
    let shapes = [
        [images, channels, height, width],
        [of.filters, channels / of.groups, of.kernel[0], of.kernel[1]],
        [images, of.filters, of.windows[0], of.windows[1]],
    ];
    let elements: usize =
        shapes.iter().map(|shape| shape.iter().map(|&size| size as usize).product::<usize>()).sum();
    // It may widen operands of bf16.
    (2 * elements * size_of::<f32>()).max(SMALL_WORKSPACE_BYTES)
}

#[derive(Clone, Copy)]
pub(super) struct Cudnn {
    functions: &'static Functions,
    handle: DnnHandle,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Cudnn {}

impl Cudnn {
    /// # Safety
    /// `library` is from `library`, and the driver of `stream` is entered.
    pub unsafe fn new(library: &'static Library, stream: Handle) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the caller's.
        unsafe {
            let functions = Functions::load(library, "cudnn")?;
            check((functions.Create)(&raw mut handle))?;
            check((functions.SetStream)(handle, stream.cast()))?;
            // As the handle, they are kept until the process ends.
            Ok(Self { functions: Box::leak(Box::new(functions)), handle })
        }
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
        let f = self.functions;
        let mut workspace_bytes = 0;
        // SAFETY: each descriptor is set after it is made, and only the size of the workspace is written.
        unsafe {
            let tensor = |[n, c, h, w]: [i32; 4]| {
                let tensor = Owned::new(
                    |to| check((f.CreateTensorDescriptor)(to)),
                    move |raw| (f.DestroyTensorDescriptor)(raw),
                )?;
                check((f.SetTensor4dDescriptor)(tensor.raw, CUDNN_TENSOR_NHWC, data, n, c, h, w))
                    .map(|()| tensor)
            };
            let x = tensor(sizes)?;
            let y = tensor([sizes[0], filters, windows[0], windows[1]])?;
            let w = Owned::new(
                |to| check((f.CreateFilterDescriptor)(to)),
                move |raw| (f.DestroyFilterDescriptor)(raw),
            )?;
            let channels = sizes[1] / groups;
            check((f.SetFilter4dDescriptor)(
                w.raw,
                data,
                CUDNN_TENSOR_NHWC,
                filters,
                channels,
                kernel[0],
                kernel[1],
            ))?;
            let how = Owned::new(
                |to| check((f.CreateConvolutionDescriptor)(to)),
                move |raw| (f.DestroyConvolutionDescriptor)(raw),
            )?;
            #[rustfmt::skip]
            check((f.SetConvolution2dDescriptor)(
                how.raw, padding[0], padding[1], step[0], step[1], dilation[0], dilation[1],
                sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT,
            ))?;
            check((f.SetConvolutionGroupCount)(how.raw, groups))?;
            check((f.SetConvolutionMathType)(how.raw, math))?;
            let (handle, bytes) = (self.handle, &raw mut workspace_bytes);
            #[rustfmt::skip]
            let status = match pass {
                ConvPass::Forward =>
                    (f.GetConvolutionForwardWorkspaceSize)(handle, x.raw, w.raw, how.raw, y.raw, FORWARD, bytes),
                ConvPass::InputGrad =>
                    (f.GetConvolutionBackwardDataWorkspaceSize)(handle, w.raw, y.raw, how.raw, x.raw, OF_INPUT, bytes),
                ConvPass::WeightGrad =>
                    (f.GetConvolutionBackwardFilterWorkspaceSize)(handle, x.raw, y.raw, how.raw, w.raw, OF_FILTERS, bytes),
            };
            if NOT_SUPPORTED.contains(&status) {
                return Ok(None);
            }
            check(status)?;
            if workspace_bytes > most_workspace_bytes(of) {
                let megabytes = workspace_bytes / 1_000_000;
                return Err(Error::device(format!(
                    "cuDNN asks for a workspace of {megabytes} MB for {of:?}"
                )));
            }
            Ok(Some(Box::new(Described { cudnn: self, pass, x, w, y, how, workspace_bytes })))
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
        let f = self.cudnn.functions;
        let (of_x, of_w, of_y) = (self.x.raw, self.w.raw, self.y.raw);
        #[rustfmt::skip]
        // SAFETY: the caller's.
        let status = unsafe {
            match self.pass {
                ConvPass::Forward =>
                    (f.ConvolutionForward)(handle, one, of_x, x, of_w, w, how, FORWARD, workspace, bytes, zero, of_y, y),
                ConvPass::InputGrad =>
                    (f.ConvolutionBackwardData)(handle, one, of_w, w, of_y, y, how, OF_INPUT, workspace, bytes, zero, of_x, x),
                ConvPass::WeightGrad =>
                    (f.ConvolutionBackwardFilter)(handle, one, of_x, x, of_y, y, how, OF_FILTERS, workspace, bytes, zero, of_w, w),
            }
        };
        check(status)
    }
}
