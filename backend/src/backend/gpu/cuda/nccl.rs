//! NCCL. It is not taken from `cudarc`, which does not look for it under its usual name.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use crate::backend::gpu::driver::Owned;
use crate::backend::gpu::foreign::{self, Handle, functions, pointer, succeeded};
use crate::backend::gpu::{Gpu, Vendor};
use crate::backend::{Array, Collective, Storage};
use crate::error::{Error, Result};
use crate::ir::{DType, Layout};

const FLOAT32: c_int = 7;
const SUM: c_int = 0;

#[derive(Clone, Copy)]
#[repr(C)]
struct Name([u8; Collective::NAME_BYTES]);

functions! {
    struct Functions {
        GetUniqueId(*mut Name);
        CommInitRank(*mut Handle, c_int, Name, c_int);
        CommAbort(Handle);
        AllReduce(Handle, Handle, usize, c_int, c_int, Handle, Handle);
    }
}

fn functions() -> Result<Functions> {
    static LOADED: LazyLock<Option<Functions>> = LazyLock::new(|| {
        // SAFETY: these are the signatures of NCCL's header.
        unsafe { Functions::load(foreign::library(["libnccl.so.2".to_owned()])?, "nccl").ok() }
    });
    LOADED.ok_or_else(|| Error::device("NCCL was not found"))
}

pub struct Nccl {
    gpu: Gpu,
    communicator: Owned,
}

impl Nccl {
    pub(in crate::backend) fn is_possible(gpu: Gpu) -> bool {
        gpu.vendor == Vendor::Cuda && functions().is_ok() && gpu.context().enter().is_ok()
    }

    pub(in crate::backend) fn new_name() -> Result<Vec<u8>> {
        let mut name = Name([0; _]);
        // SAFETY: it writes only the name.
        succeeded("NCCL", unsafe { (functions()?.GetUniqueId)(&raw mut name) }).map(|()| name.0.to_vec())
    }

    pub(in crate::backend) fn join(gpu: Gpu, name: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        let f = functions()?;
        let name = Name(name.try_into().expect("it is from `new_name`"));
        let _entered = gpu.context().enter()?;
        // SAFETY: the communicator is ended once. Unlike destroying it, aborting waits for no other process.
        let communicator = unsafe {
            Owned::new(
                |to| succeeded("NCCL", (f.CommInitRank)(to, ranks as c_int, name, rank as c_int)),
                move |raw| (f.CommAbort)(raw),
            )?
        };
        Ok(Self { gpu, communicator })
    }

    pub(in crate::backend) fn sum(&self, terms: Array) -> Result<Array> {
        let terms = terms.at(Some(self.gpu))?;
        let dtype = DType::F32;
        let len = terms.layout.len();
        let source = terms.storage.memory().expect("it has just been moved");
        assert!(terms.dtype == dtype && terms.layout.is_contiguous());
        let from = source.address + (terms.layout.offset as usize * dtype.size()) as u64;
        let sums = self.gpu.allocate(len * dtype.size())?;
        let driver = self.gpu.context().enter()?;
        // SAFETY: both have `len` floats on this GPU, and whatever uses their memory next is queued behind this.
        succeeded("NCCL", unsafe {
            (functions()?.AllReduce)(
                pointer(from),
                pointer(sums.address),
                len,
                FLOAT32,
                SUM,
                self.communicator.raw,
                driver.stream(),
            )
        })?;
        Ok(Array {
            storage: Arc::new(Storage::on_gpu(sums, len * dtype.size())),
            layout: Layout::dense(&terms.layout.shape),
            dtype,
        })
    }
}

impl Drop for Nccl {
    /// A sum may still be queued. The ranks queue each sum together, so none waits for one that has left.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.gpu.synchronize();
        }
    }
}
