//! NVIDIA's driver. `cudarc` panics on a library that is missing, so each is asked for before its first use.

mod cublas;
mod cudnn;
mod nccl;
mod nvrtc;
pub(super) mod toolkit;

use std::cell::OnceCell;
use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
pub(crate) use nccl::Nccl;
pub(super) use nvrtc::Nvrtc;
use toolkit::{Machine, OLDEST_CUDA};

use super::Address;
use super::contraction::Contractor;
use super::driver::{Abilities, Compiler, Driver, Function, Grid, Owned, USUAL_SHARED_BYTES};
use super::foreign::{self, WORKSPACE_BYTES, check_number};
use super::product::{Prepared, Product};
use super::warning::warn_once;
use crate::error::{Error, Result};

fn check(result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: it writes the address of a static string, or null.
    let text = unsafe {
        sys::cuGetErrorString(result, &raw mut text);
        if text.is_null() { c"" } else { CStr::from_ptr(text) }
    };
    let advice = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => "; `nvidia-smi` shows what else is using the GPU",
        CUresult::CUDA_ERROR_NO_DEVICE => "; check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        _ => "",
    };
    Err(Error::device(format!("the CUDA driver says: {} ({result:?}){advice}", text.to_string_lossy())))
}

/// The first driver whose graphs can hold launches that begin early.
const OVERLAPS_IN_GRAPHS: i32 = 12_030;

struct Cuda {
    machine: Machine,
    abilities: Abilities,
    context: sys::CUcontext,
    stream: sys::CUstream,
    workspace: Address,
    cublas: cublas::Cublas,
    /// Each is large, and so is loaded only for the first product that it might take.
    cudnn: OnceCell<Option<cudnn::Cudnn>>,
    cutensor: OnceCell<Option<Contractor>>,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Cuda {}

/// It sets `count` to the number of visible GPUs, once it knows that.
pub(super) fn open(number: usize, count: &mut i32) -> Result<(Box<dyn Driver>, Box<dyn Compiler>)> {
    let mut version = 0;
    let mut device = 0;
    let mut major = 0;
    let mut minor = 0;
    let mut context = null_mut();
    let mut stream = null_mut();
    let mut workspace = 0;
    // SAFETY: the library is there, and each call writes to the variable that it is given.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::device(
                "NVIDIA's driver was not found; install it, or choose the device `cpu`",
            ));
        }
        check(sys::cuDriverGetVersion(&raw mut version))?;
        if version / 1000 < OLDEST_CUDA {
            return Err(Error::device(format!(
                "the driver is for CUDA {}; install one for 12 or later",
                version / 1000
            )));
        }
        check(sys::cuInit(0))?;
        check(sys::cuDeviceGetCount(count))?;
        check(sys::cuDeviceGet(&raw mut device, check_number(number, *count, "nvidia-smi -L")?))?;
        check(sys::cuDeviceGetAttribute(
            &raw mut major,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            device,
        ))?;
        check(sys::cuDeviceGetAttribute(
            &raw mut minor,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            device,
        ))?;
        let machine = Machine { driver: version / 1000, capability: 10 * major + minor };
        let abilities = Abilities {
            capability: machine.capability as u32,
            overlaps_launches: major >= 9 && version >= OVERLAPS_IN_GRAPHS,
        };
        let compiler = Nvrtc::new(machine)?;
        let cublas_library = cublas::library(machine)?;
        check(sys::cuDevicePrimaryCtxRetain(&raw mut context, device))?;
        check(sys::cuCtxSetCurrent(context))?;
        check(sys::cuStreamCreate(&raw mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        check(sys::cuMemAlloc_v2(&raw mut workspace, WORKSPACE_BYTES))?;
        let cublas = cublas::Cublas::new(cublas_library, stream.cast(), workspace)?;
        let (cudnn, cutensor) = Default::default();
        Ok((
            Box::new(Cuda { machine, abilities, context, stream, workspace, cublas, cudnn, cutensor }),
            Box::new(compiler),
        ))
    }
}

impl Cuda {
    /// `None` if it is not installed, or cannot be used. An error may be for lack of memory, and so is not remembered.
    ///
    /// The driver is entered.
    fn cudnn(&self) -> Result<Option<cudnn::Cudnn>> {
        if let Some(&known) = self.cudnn.get() {
            return Ok(known);
        }
        let library = cudnn::library(self.machine).unwrap_or_else(|error| {
            warn_once("convolutions run more slowly, without cuDNN", error);
            None
        });
        // SAFETY: it is that library, and the driver is entered.
        let cudnn =
            library.map(|library| unsafe { cudnn::Cudnn::new(library, self.stream.cast()) }).transpose()?;
        Ok(*self.cudnn.get_or_init(|| cudnn))
    }

    /// Not through `cudarc`, which neither looks for the library under its usual name nor binds its compute descriptors.
    ///
    /// The driver is entered.
    fn load_cutensor(&self) -> Option<Contractor> {
        let library = foreign::library(["libcutensor.so.2", "cutensor.dll"].map(String::from))?;
        // SAFETY: each descriptor is an exported variable that holds a pointer.
        let compute =
            |name| unsafe { foreign::symbol::<*const usize>(library, name).map(|variable| *variable) };
        let load = || {
            let computes = [compute("CUTENSOR_COMPUTE_DESC_32F")?, compute("CUTENSOR_COMPUTE_DESC_64F")?];
            // SAFETY: it is that library, and the workspace is this stream's.
            let contractor = unsafe {
                Contractor::new(library, "cuTENSOR", computes, self.stream.cast(), self.workspace)
            }?;
            contractor.check_trial(self, false).map(|()| contractor)
        };
        load()
            .inspect_err(|error| warn_once("strided products run more slowly, without cuTENSOR", error))
            .ok()
    }
}

impl Driver for Cuda {
    fn enter(&self) -> Result<()> {
        // SAFETY: the context is never released.
        check(unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    fn stream(&self) -> *mut c_void {
        self.stream.cast()
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let mut address = 0;
        // SAFETY: it writes only the address.
        match unsafe { sys::cuMemAlloc_v2(&raw mut address, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            result => check(result).map(|()| Some(address)),
        }
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's.
        check(unsafe { sys::cuMemFree_v2(address) })
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller's. Memory that is not pinned has been staged by the time this returns.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream) })
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, self.stream) })
            .and(self.synchronize())
    }

    fn mark(&self) -> Result<Option<Owned>> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the event is destroyed once, and the stream never.
        unsafe {
            let event = Owned::<c_void>::new(
                |to| check(sys::cuEventCreate(to.cast(), flags)),
                |event| sys::cuEventDestroy_v2(event.cast()),
            )?;
            check(sys::cuEventRecord(event.raw.cast(), self.stream)).map(|()| Some(event))
        }
    }

    unsafe fn download_at(&self, mark: &Owned, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's. The copy is on the default stream, which does not wait for ours.
        unsafe {
            check(sys::cuEventSynchronize(mark.raw.cast()))?;
            check(sys::cuMemcpyDtoH_v2(to.cast(), from, bytes))
        }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        check(unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    unsafe fn load(&self, binary: &[u8]) -> Result<Owned> {
        // SAFETY: the caller's, and the module is unloaded once.
        unsafe {
            Owned::<c_void>::new(
                |to| check(sys::cuModuleLoadData(to.cast(), binary.as_ptr().cast())),
                |module| sys::cuModuleUnload(module.cast()),
            )
        }
    }

    unsafe fn function(&self, module: &Owned, name: &CStr) -> Result<Function> {
        let mut function = null_mut();
        // SAFETY: the caller's.
        check(unsafe { sys::cuModuleGetFunction(&raw mut function, module.raw.cast(), name.as_ptr()) })?;
        Ok(Function(function.cast()))
    }

    unsafe fn launch(
        &self,
        Function(function): Function,
        Grid { blocks, threads, shared_bytes, begins_early }: Grid,
        mut argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller's. Zeros are a valid attribute, and it outlives the call.
        unsafe {
            if shared_bytes as usize > USUAL_SHARED_BYTES {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                check(sys::cuFuncSetAttribute(function.cast(), limit, shared_bytes as i32))?;
            }
            let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
            early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes,
                hStream: self.stream,
                attrs: &raw mut early,
                numAttrs: begins_early.into(),
            };
            check(sys::cuLaunchKernelEx(&raw const config, function.cast(), &raw mut argument, null_mut()))
        }
    }

    fn begin_recording(&self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is never destroyed.
        check(unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) })
    }

    fn end_recording(&self) -> Result<Owned> {
        // SAFETY: each handle is destroyed once, and what is instantiated does not need its graph.
        unsafe {
            let graph = Owned::new(
                |to| check(sys::cuStreamEndCapture(self.stream, to)),
                |graph| sys::cuGraphDestroy(graph),
            )?;
            Owned::<c_void>::new(
                |to| check(sys::cuGraphInstantiateWithFlags(to.cast(), graph.raw, 0)),
                |recording| sys::cuGraphExecDestroy(recording.cast()),
            )
        }
    }

    unsafe fn replay(&self, recording: &Owned) -> Result<()> {
        // SAFETY: the caller's.
        check(unsafe { sys::cuGraphLaunch(recording.raw.cast(), self.stream) })
    }

    fn prepare(&self, product: &Product, tf32: bool) -> Result<Option<Box<dyn Prepared>>> {
        match product {
            Product::Gemm(gemm) => self.cublas.prepare(*gemm, tf32),
            Product::Convolution(convolution) => {
                self.cudnn()?.map_or(Ok(None), |cudnn| cudnn.prepare(convolution, tf32))
            }
            Product::Contraction(contraction) => {
                let cutensor = self.cutensor.get_or_init(|| self.load_cutensor());
                cutensor.map(|library| library.prepare(contraction)).transpose()
            }
        }
    }
}
