//! What a vendor provides.

use std::ffi::{CStr, c_void};

use super::Address;
use super::product::{Prepared, Product};
use crate::error::Result;

/// Something of a foreign library's, which is destroyed when this is dropped.
pub(super) struct Owned<T = c_void> {
    pub raw: *mut T,
    destroy: Box<dyn Fn(*mut T) + Send>,
}

// SAFETY: the vendors' handles belong to no thread, and are used only while their driver is entered.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    /// `create` writes the handle to the place that it is given.
    pub fn new<R>(
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: impl Fn(*mut T) -> R + Send + 'static,
    ) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        create(&raw mut raw)?;
        Ok(Self { raw, destroy: Box::new(move |raw| drop(destroy(raw))) })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        (self.destroy)(self.raw);
    }
}

/// A kernel, for as long as its module lives.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(any(feature = "cuda", feature = "hip")),
    allow(dead_code, reason = "only real drivers read it")
)]
pub(super) struct Function(pub *mut c_void);

// SAFETY: as for `Owned`.
unsafe impl Send for Function {}

/// The size of a launch.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    /// Of each block, up to `Abilities::max_shared_bytes`.
    pub shared_bytes: u32,
    /// Whether it may begin before the kernel ahead of it has ended. The prelude's `await_previous` has the rules.
    pub begins_early: bool,
}

/// What a launch may have without asking: 48 KiB, less room for the few variables that a kernel declares itself.
pub(super) const USUAL_SHARED_BYTES: usize = 47 << 10;

/// What a GPU can do beyond what all can.
#[derive(Clone, Copy, Default)]
pub(super) struct Abilities {
    /// NVIDIA's compute capability, such as 90 for sm_90. It is 0 for other vendors.
    pub capability: u32,
    /// Whether a launch can begin early, which CUDA calls programmatic dependent launch.
    pub overlaps_launches: bool,
}

impl Abilities {
    /// Whether it has the instructions of `tensor_cores.cuh`.
    pub fn has_tensor_cores(self) -> bool {
        self.capability >= 80
    }

    /// Only Hopper has `wgmma`; later GPUs do not.
    pub fn has_wgmma(self) -> bool {
        self.capability == 90
    }

    /// Of one block.
    pub fn max_shared_bytes(self) -> usize {
        match self.capability {
            90 | 100 | 103 => 227 << 10,
            80 | 87 => 163 << 10,
            86.. => 99 << 10,
            _ => USUAL_SHARED_BYTES,
        }
    }
}

/// One GPU and its stream. Every method but `enter` requires that `enter` was this thread's last word to the vendor.
pub(super) trait Driver: Send {
    /// Makes it the GPU that this thread's calls go to.
    fn enter(&self) -> Result<()>;

    /// For a library to queue its work on.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only NCCL asks"))]
    fn stream(&self) -> *mut c_void;

    fn abilities(&self) -> Abilities;

    /// `None` if there is no room.
    fn allocate(&self, bytes: usize) -> Result<Option<Address>>;

    /// # Safety
    /// It is from `allocate`, and nothing that is queued uses it.
    unsafe fn free(&self, address: Address) -> Result<()>;

    /// Queues a copy. `from` has been read when this returns.
    ///
    /// # Safety
    /// There is room at `to`.
    unsafe fn upload(&self, from: &[u8], to: Address) -> Result<()>;

    /// Waits for the stream, and copies.
    ///
    /// # Safety
    /// Both have that many bytes.
    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()>;

    /// Marks the end of what is queued now. `None` if the driver cannot wait for less than everything.
    fn mark(&self) -> Result<Option<Owned>> {
        Ok(None)
    }

    /// As `download`, but it waits only for what is ahead of `mark`.
    ///
    /// # Safety
    /// As for that. `mark` is from `mark`, and nothing after it writes those bytes.
    unsafe fn download_at(&self, _mark: &Owned, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.download(from, to, bytes) }
    }

    /// Queues a copy within the GPU.
    ///
    /// # Safety
    /// Both have that many bytes, and do not overlap.
    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;

    fn synchronize(&self) -> Result<()>;

    /// # Safety
    /// `binary` is from this GPU's compiler.
    unsafe fn load(&self, binary: &[u8]) -> Result<Owned>;

    /// # Safety
    /// `module` is from `load`.
    unsafe fn function(&self, module: &Owned, name: &CStr) -> Result<Function>;

    /// # Safety
    /// `argument` points to the kernel's one argument, and all that the kernel reaches through it is in bounds.
    unsafe fn launch(&self, function: Function, grid: Grid, argument: *mut c_void) -> Result<()>;

    /// From now until `end_recording`, what is queued does not run.
    fn begin_recording(&self) -> Result<()>;

    fn end_recording(&self) -> Result<Owned>;

    /// # Safety
    /// `recording` is from `end_recording`, and queueing the same work directly would be safe.
    unsafe fn replay(&self, recording: &Owned) -> Result<()>;

    /// `None` if no library that is installed takes it. With `tf32`, f32 operands may be rounded to that.
    ///
    /// An error may be for lack of memory.
    fn prepare(&self, product: &Product, tf32: bool) -> Result<Option<Box<dyn Prepared>>>;
}

pub(super) trait Compiler: Send + Sync {
    /// All that decides the binary, apart from the source.
    fn identity(&self) -> String;

    fn compile(&self, source: &CStr) -> Result<Vec<u8>>;
}
