//! Chooses a GPU for this process, which may be one of several ranks on its machine.

use super::{Device, Processor};
use crate::backend::gpu::{Gpu, Vendor};
use crate::error::Result;

pub(super) fn best() -> Result<Device> {
    for vendor in [Vendor::Cuda, Vendor::Hip] {
        let mut visible = 0;
        let opened = own_gpu(vendor, &mut visible);
        // A rank on the CPU would hold all the others up.
        if opened.is_ok() || visible > 1 && local_rank() > Some(0) {
            return opened;
        }
    }
    Ok(Device::cpu())
}

/// The GPU of this process's number among the ranks on its machine, or the only one that it can see.
pub(super) fn own_gpu(vendor: Vendor, visible: &mut i32) -> Result<Device> {
    Gpu::of_rank(vendor, local_rank().unwrap_or(0), visible).map(|gpu| Device::of(Processor::Gpu(gpu)))
}

fn local_rank() -> Option<usize> {
    // Slurm's comes last, since the ranks that another launcher starts within a job inherit it.
    let names = [
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "PMI_LOCAL_RANK",
        "SLURM_LOCALID",
    ];
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}
