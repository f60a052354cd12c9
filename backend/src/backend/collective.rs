//! Sums among the GPUs of several processes, through NCCL, which is loaded at run time.

#![cfg_attr(not(feature = "cuda"), allow(unused_variables, reason = "no other GPU has a library for it"))]

#[cfg(feature = "cuda")]
use super::gpu::Nccl;
use super::{Array, Device};
use crate::error::Result;

pub enum Collective {
    #[cfg(feature = "cuda")]
    Nccl(Nccl),
}

impl Collective {
    pub const NAME_BYTES: usize = 128;

    pub fn is_possible(device: Device) -> bool {
        #[cfg(feature = "cuda")]
        return device.gpu().is_some_and(Nccl::is_possible);
        #[cfg(not(feature = "cuda"))]
        false
    }

    /// For one process to make, and all to join by, once that is known to be possible.
    pub fn new_name() -> Result<Vec<u8>> {
        #[cfg(feature = "cuda")]
        return Nccl::new_name();
        #[cfg(not(feature = "cuda"))]
        unreachable!("it is not possible")
    }

    pub fn join(device: Device, name: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return Nccl::join(device.gpu().expect("it is possible"), name, rank, ranks).map(Self::Nccl);
        #[cfg(not(feature = "cuda"))]
        unreachable!("it is not possible")
    }

    /// Queues the sum of all processes' vectors of f32, which are equally long.
    pub fn sum(&self, terms: Array) -> Result<Array> {
        match *self {
            #[cfg(feature = "cuda")]
            Self::Nccl(ref nccl) => nccl.sum(terms),
        }
    }
}
