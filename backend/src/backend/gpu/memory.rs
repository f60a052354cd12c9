//! A GPU's memory. The drivers are slow to allocate and wait when they free, so blocks are kept for reuse.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use super::driver::{Driver, Owned};
use super::{Address, Context, Gpu, lock};
use crate::backend::{derived, profile};
use crate::error::{Error, Result};

/// The spare blocks, by size and address. The lowest goes first, so a repeated step meets the same addresses again.
#[derive(Default)]
pub(super) struct Pool(Mutex<BTreeSet<(usize, Address)>>);

pub(super) fn release_spare(context: &Context) -> Result<()> {
    release_all_of(&**context.enter()?, context)
}

/// Calls a library, and if that fails, once more with all that can be freed. Libraries allocate memory of their own, and do not
/// all say when that is what they lack.
pub(super) fn with_room<T>(
    driver: &dyn Driver,
    context: &Context,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    call().or_else(|_| release_all_of(driver, context).and_then(|()| call()))
}

/// The spare blocks, and the casts that are kept beside weights.
fn release_all_of(driver: &dyn Driver, context: &Context) -> Result<()> {
    derived::release_all(Some(context.gpu));
    release_spare_of(driver, context)
}

fn release_spare_of(driver: &dyn Driver, context: &Context) -> Result<()> {
    let spare = std::mem::take(&mut *lock(&context.pool.0));
    driver.synchronize()?;
    // SAFETY: nothing holds a spare block, and what was queued on it has run.
    spare.into_iter().try_for_each(|(_, address)| unsafe { driver.free(address) })
}

/// There are eight sizes to each doubling, so that tensors of about one size share blocks.
fn block_size(bytes: usize) -> Option<usize> {
    let step = (1usize << bytes.max(1).ilog2() >> 3).max(512);
    bytes.max(1).checked_next_multiple_of(step)
}

/// A place in a GPU's stream.
pub(in crate::backend) struct Mark {
    context: &'static Context,
    event: Option<Owned>,
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _driver = self.context.enter();
        self.event.take();
    }
}

/// A block, which is not initialized at first.
pub(in crate::backend) struct Memory {
    context: &'static Context,
    pub(super) address: Address,
    size: usize,
}

impl Memory {
    pub(super) fn new(context: &'static Context, bytes: usize) -> Result<Self> {
        match Self::spare(context, bytes) {
            Some(memory) => Ok(memory),
            None => Self::with_driver(&**context.enter()?, context, bytes),
        }
    }

    fn spare(context: &'static Context, bytes: usize) -> Option<Self> {
        let size = block_size(bytes)?;
        let mut spare = lock(&context.pool.0);
        let &(_, address) = spare.range((size, 0)..=(size, Address::MAX)).next()?;
        spare.remove(&(size, address));
        Some(Self { context, address, size })
    }

    /// A new block, for a thread that has entered the driver.
    pub(super) fn with_driver(driver: &dyn Driver, context: &'static Context, bytes: usize) -> Result<Self> {
        let size = block_size(bytes).ok_or(Error::OutOfMemory { bytes })?;
        profile::note(|profile| profile.allocations += 1);
        let mut address = driver.allocate(size)?;
        for release in [release_spare_of, release_all_of] {
            if address.is_none() {
                release(driver, context)?;
                address = driver.allocate(size)?;
            }
        }
        Ok(Self { context, address: address.ok_or(Error::OutOfMemory { bytes })?, size })
    }

    pub fn gpu(&self) -> Gpu {
        self.context.gpu
    }

    pub fn upload(&mut self, from: &[u8]) -> Result<()> {
        assert!(from.len() <= self.size);
        // SAFETY: there is room, as just checked.
        if from.is_empty() { Ok(()) } else { unsafe { self.context.enter()?.upload(from, self.address) } }
    }

    /// The end of what is queued now on its GPU.
    pub fn mark(&self) -> Result<Mark> {
        Ok(Mark { context: self.context, event: self.context.enter()?.mark()? })
    }

    /// It waits for all that is queued, or only for what is ahead of `mark`.
    ///
    /// # Safety
    /// `to` has room for the part. `mark` is from this memory, which has not been written since.
    pub unsafe fn download(&self, part: Range<usize>, to: *mut u8, mark: Option<&Mark>) -> Result<()> {
        assert!(part.end <= self.size);
        if part.is_empty() {
            return Ok(());
        }
        let (driver, from) = (self.context.enter()?, self.address + part.start as u64);
        // SAFETY: the caller's, and the part lies within this block.
        unsafe {
            match mark.and_then(|mark| mark.event.as_ref()) {
                Some(event) => driver.download_at(event, from, to, part.len()),
                None => driver.download(from, to, part.len()),
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        lock(&self.context.pool.0).insert((self.size, self.address));
    }
}
