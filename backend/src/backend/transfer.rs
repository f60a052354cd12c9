//! Copies between the host's memory and that of GPUs. A place is a GPU, or `None` for the host.

use std::ops::Range;
use std::sync::Arc;

use super::gpu::{Gpu, Mark};
use super::{Array, Bindings, Storage};
use crate::error::Result;

impl Storage {
    fn copied_to(&self, place: Option<Gpu>, part: Range<usize>) -> Result<Self> {
        assert!(part.start <= part.end && part.end <= self.bytes());
        match (self.memory(), place) {
            (Some(memory), None) => {
                let copy = Self::for_result(part.len())?;
                // SAFETY: the part lies within this storage, and the copy is new and as long as the part.
                unsafe { memory.download(part, copy.start(), None) }.map(|()| copy)
            }
            (Some(_), Some(_)) => self.copied_to(None, part.clone())?.copied_to(place, 0..part.len()),
            (None, Some(gpu)) => {
                let mut memory = gpu.allocate(part.len())?;
                memory.upload(&self.as_slice()[part.clone()])?;
                Ok(Self::on_gpu(memory, part.len()))
            }
            (None, None) => unreachable!("nothing is copied within the host"),
        }
    }
}

impl Array {
    /// The same elements in the memory of `place`. Of the storage behind a view, only what it spans is copied.
    pub(super) fn at(mut self, place: Option<Gpu>) -> Result<Self> {
        if self.storage.place() != place {
            let (low, high) = if self.layout.len() == 0 { (0, -1) } else { self.layout.extent() };
            let [start, end] = [low, high + 1].map(|at| at as usize * self.dtype.size());
            self.storage = Arc::new(self.storage.copied_to(place, start..end)?);
            self.layout.offset -= low;
        }
        Ok(self)
    }

    pub fn on_host(self) -> Result<Self> {
        self.at(None)
    }

    /// For reading it after more work has been queued, without waiting for that work.
    pub fn for_later(self) -> Result<Download> {
        Ok(Download { mark: self.storage.memory().map(|memory| memory.mark()).transpose()?, array: self })
    }
}

/// An array that the host is going to read.
pub struct Download {
    /// While it is held here, no plan can overwrite it.
    array: Array,
    mark: Option<Mark>,
}

impl Download {
    /// Waits for the work that makes it, and copies all its storage.
    pub fn on_host(self) -> Result<Array> {
        let Self { mut array, mark } = self;
        if let Some(memory) = array.storage.memory() {
            let copy = Storage::for_result(array.storage.bytes())?;
            // SAFETY: the copy is new and as long as the storage, which this has held since the mark.
            unsafe { memory.download(0..copy.bytes(), copy.start(), mark.as_ref()) }?;
            array.storage = Arc::new(copy);
        }
        Ok(array)
    }
}

impl Bindings {
    /// Runs `work` with all inputs at `place`. Only a tensor that belongs to no device can lie elsewhere.
    pub(super) fn at<R>(
        &mut self,
        place: Option<Gpu>,
        work: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let mut others = Vec::new();
        for (slot, storage) in self.inputs.iter().enumerate() {
            if let Some(storage) = storage.as_ref().filter(|storage| storage.place() != place) {
                others.push((slot, Some(Arc::new(storage.copied_to(place, 0..storage.bytes())?))));
            }
        }
        let mut swap = |bindings: &mut Self| {
            for (slot, other) in &mut others {
                std::mem::swap(&mut bindings.inputs[*slot], other);
            }
        };
        swap(self);
        let result = work(self);
        swap(self);
        result
    }
}
