//! AMD's runtime, from ROCm 6 or 7.

mod hipblas;
mod hiprtc;
mod rocm;

use std::cell::OnceCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

pub(super) use hiprtc::Hiprtc;
use rocm::Rocm;

use super::Address;
use super::contraction::Contractor;
use super::driver::{Abilities, Compiler, Driver, Function, Grid, Owned};
use super::foreign::{self, Handle, WORKSPACE_BYTES, check_number, functions, pointer};
use super::product::{Prepared, Product};
use super::warning::warn_once;
use crate::error::{Error, Result};

const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;
const NON_BLOCKING: u32 = 1;
const CAPTURE_THREAD_LOCAL: c_int = 1;
/// hipTensor's compute descriptors for f32 and f64.
const COMPUTES: [usize; 2] = [1 << 2, 1 << 4];

/// `hipDeviceProp_tR0600`, whose layout is fixed by its name.
#[repr(C, align(8))]
struct Properties {
    _before: [u8; 1160],
    architecture: [u8; 256],
    _after: [u8; 56],
}

functions! {
    struct Runtime {
        GetLastError();
        GetDeviceCount(*mut c_int);
        GetDevicePropertiesR0600(*mut Properties, c_int);
        SetDevice(c_int);
        StreamCreateWithFlags(*mut Handle, u32);
        StreamSynchronize(Handle);
        Malloc(*mut Handle, usize);
        Free(Handle);
        MemcpyHtoDAsync(Handle, *const u8, usize, Handle);
        MemcpyDtoHAsync(*mut u8, Handle, usize, Handle);
        MemcpyDtoDAsync(Handle, Handle, usize, Handle);
        ModuleLoadData(*mut Handle, *const u8);
        ModuleUnload(Handle);
        ModuleGetFunction(*mut Handle, Handle, *const c_char);
        ModuleLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut Handle, *mut Handle);
        StreamBeginCapture(Handle, c_int);
        StreamEndCapture(Handle, *mut Handle);
        GraphInstantiateWithFlags(*mut Handle, Handle, u64);
        GraphDestroy(Handle);
        GraphExecDestroy(Handle);
        GraphLaunch(Handle, Handle);
    }
}

struct Hip {
    rocm: Rocm,
    runtime: Runtime,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    number: c_int,
    stream: Handle,
    workspace: Address,
    hipblas: Option<hipblas::Hipblas>,
    /// Loaded for the first product that it might take.
    hiptensor: OnceCell<Option<Contractor>>,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Hip {}

/// It sets `count` to the number of visible GPUs, once it knows that.
pub(super) fn open(number: usize, count: &mut c_int) -> Result<(Box<dyn Driver>, Box<dyn Compiler>)> {
    if !cfg!(target_os = "linux") {
        return Err(Error::device("HIP is supported on Linux only; choose the device `cpu`"));
    }
    let rocm = Rocm::find()?;
    let amdhip = rocm.runtime;
    let mut stream = null_mut();
    // SAFETY: these are the signatures of HIP's header, and each call writes to the variable that it is given.
    unsafe {
        let runtime = Runtime::load(amdhip, "hip")?;
        let explain = foreign::symbol(amdhip, "hipGetErrorString")?;
        let mut hip = Hip {
            rocm,
            runtime,
            explain,
            number: 0,
            stream,
            workspace: 0,
            hipblas: None,
            hiptensor: OnceCell::new(),
        };
        match (runtime.GetDeviceCount)(count) {
            NO_DEVICE => *count = 0,
            status => hip.check(status)?,
        }
        hip.number = check_number(number, *count, "rocminfo")?;
        let mut properties: Properties = std::mem::zeroed();
        hip.check((runtime.GetDevicePropertiesR0600)(&raw mut properties, hip.number))?;
        let architecture =
            CStr::from_bytes_until_nul(&properties.architecture).unwrap_or_default().to_string_lossy();
        let compiler = Hiprtc::new(&architecture)?;
        let hipblas = hip.rocm.hipblas()?;
        hip.enter()?;
        hip.check((runtime.StreamCreateWithFlags)(&raw mut stream, NON_BLOCKING))?;
        hip.stream = stream;
        hip.workspace =
            hip.allocate(WORKSPACE_BYTES)?.ok_or(Error::OutOfMemory { bytes: WORKSPACE_BYTES })?;
        if hipblas::supports(hipblas, &architecture) {
            hip.hipblas = Some(hipblas::Hipblas::new(hipblas, stream, hip.workspace)?);
        } else {
            warn_once(
                "matrix products run more slowly, without hipBLAS",
                format!("rocBLAS has no kernels for {architecture}"),
            );
        }
        Ok((Box::new(hip), Box::new(compiler)))
    }
}

impl Hip {
    /// The driver is entered.
    fn load_hiptensor(&self) -> Option<Contractor> {
        let library = self.rocm.hiptensor()?;
        // SAFETY: it is that library, and the workspace is large enough.
        let contractor =
            unsafe { Contractor::new(library, "hipTensor", COMPUTES, self.stream, self.workspace) };
        let tried = contractor.and_then(|contractor| contractor.check_trial(self, true).map(|()| contractor));
        tried
            .inspect_err(|error| warn_once("strided products run more slowly, without hipTensor", error))
            .ok()
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number. A failure that is not cleared is reported again by hipBLAS.
        let text = unsafe {
            (self.runtime.GetLastError)();
            CStr::from_ptr((self.explain)(status))
        };
        Err(Error::device(format!("the HIP runtime says: {} ({status})", text.to_string_lossy())))
    }
}

impl Driver for Hip {
    fn enter(&self) -> Result<()> {
        // SAFETY: it takes any number.
        self.check(unsafe { (self.runtime.SetDevice)(self.number) })
    }

    fn stream(&self) -> *mut c_void {
        self.stream
    }

    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let mut address = null_mut();
        // SAFETY: it writes only the address.
        let status = unsafe { (self.runtime.Malloc)(&raw mut address, bytes) };
        match self.check(status) {
            Err(_) if status == OUT_OF_MEMORY => Ok(None),
            checked => checked.map(|()| Some(address.addr() as Address)),
        }
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's.
        self.check(unsafe { (self.runtime.Free)(pointer(address)) })
    }

    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller's. From memory that is not pinned, HIP copies before it returns.
        self.check(unsafe {
            (self.runtime.MemcpyHtoDAsync)(pointer(to), from.as_ptr(), from.len(), self.stream)
        })
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        self.check(unsafe { (self.runtime.MemcpyDtoHAsync)(to, pointer(from), bytes, self.stream) })
            .and(self.synchronize())
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        self.check(unsafe { (self.runtime.MemcpyDtoDAsync)(pointer(to), pointer(from), bytes, self.stream) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.check(unsafe { (self.runtime.StreamSynchronize)(self.stream) })
    }

    unsafe fn load(&self, binary: &[u8]) -> Result<Owned> {
        // The runtime reads the image when a kernel is first used, so it must live as long as the module.
        let runtime = self.runtime;
        let image = binary.to_vec();
        let start = image.as_ptr();
        // SAFETY: the caller's, and the module is unloaded once.
        unsafe {
            Owned::new(
                |to| self.check((runtime.ModuleLoadData)(to, start)),
                move |module| ((runtime.ModuleUnload)(module), image.len()),
            )
        }
    }

    unsafe fn function(&self, module: &Owned, name: &CStr) -> Result<Function> {
        let mut function = null_mut();
        // SAFETY: the caller's.
        self.check(unsafe {
            (self.runtime.ModuleGetFunction)(&raw mut function, module.raw, name.as_ptr())
        })?;
        Ok(Function(function))
    }

    unsafe fn launch(
        &self,
        Function(function): Function,
        Grid { blocks, threads, shared_bytes, .. }: Grid,
        mut argument: *mut c_void,
    ) -> Result<()> {
        let launch = self.runtime.ModuleLaunchKernel;
        // SAFETY: the caller's.
        self.check(unsafe {
            launch(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                self.stream,
                &raw mut argument,
                null_mut(),
            )
        })
    }

    fn begin_recording(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.check(unsafe { (self.runtime.StreamBeginCapture)(self.stream, CAPTURE_THREAD_LOCAL) })
    }

    fn end_recording(&self) -> Result<Owned> {
        let runtime = self.runtime;
        // SAFETY: each handle is destroyed once, and what is instantiated does not need its graph.
        unsafe {
            let end = || {
                Owned::new(
                    |to| self.check((runtime.StreamEndCapture)(self.stream, to)),
                    move |graph| (runtime.GraphDestroy)(graph),
                )
            };
            // In ROCm 7.2 and earlier, a recording that fails leaves the stream unusable until another has been made.
            let graph = end().inspect_err(|_| drop(self.begin_recording().and_then(|()| end())))?;
            Owned::new(
                |to| self.check((runtime.GraphInstantiateWithFlags)(to, graph.raw, 0)),
                move |recording| (runtime.GraphExecDestroy)(recording),
            )
        }
    }

    unsafe fn replay(&self, recording: &Owned) -> Result<()> {
        // SAFETY: the caller's.
        self.check(unsafe { (self.runtime.GraphLaunch)(recording.raw, self.stream) })
    }

    fn prepare(&self, product: &Product, _: bool) -> Result<Option<Box<dyn Prepared>>> {
        match product {
            Product::Gemm(gemm) => Ok(self.hipblas.and_then(|hipblas| hipblas.prepare(*gemm))),
            Product::Convolution(_) => Ok(None),
            // It refuses or miscomputes a shared batch, and its search for a kernel makes no room for gaps.
            Product::Contraction(contraction) if !contraction.is_simple() => Ok(None),
            Product::Contraction(contraction) => {
                let hiptensor = self.hiptensor.get_or_init(|| self.load_hiptensor());
                hiptensor.map(|library| library.prepare(contraction)).transpose()
            }
        }
    }
}
