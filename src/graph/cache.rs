//! Plans, kept under the whole structure of their programs. The least recently used make way.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::composite;
use crate::backend::{Device, Executable};
use crate::error::{Error, Result};
use crate::ir::Program;

const MAX_PLANS: usize = 256;
const MAX_INSTRUCTIONS: usize = 1 << 18;
/// Leaves room to multiply any count by an element's size, or by a small factor, without overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 64;

#[derive(Default)]
struct Cache {
    /// With the time of each plan's last use.
    plans: FxHashMap<(Device, Program), (Arc<Executable>, u64)>,
    clock: u64,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn executable(device: Device, program: Program) -> Result<Arc<Executable>> {
    let key = (device, program);
    if let Some(executable) = cache().get(&key) {
        return Ok(executable);
    }
    let executable = Arc::new(compile(device, &key.1)?);
    cache().insert(key, executable.clone());
    Ok(executable)
}

pub(super) fn compile(device: Device, program: &Program) -> Result<Executable> {
    let expanded = composite::expand(program, device.target());
    if let Some(instr) = expanded.instrs.iter().find(|instr| instr.len() > MAX_ELEMENTS) {
        return Err(Error::TooLarge { sizes: instr.shape.to_vec() });
    }
    device.prepare(expanded)
}

impl Cache {
    fn get(&mut self, key: &(Device, Program)) -> Option<Arc<Executable>> {
        self.clock += 1;
        let (executable, used) = self.plans.get_mut(key)?;
        *used = self.clock;
        Some(executable.clone())
    }

    fn insert(&mut self, key: (Device, Program), executable: Arc<Executable>) {
        let instructions =
            |cache: &Self| cache.plans.keys().map(|(_, program)| program.instrs.len()).sum::<usize>();
        while self.plans.len() >= MAX_PLANS || instructions(self) > MAX_INSTRUCTIONS {
            let oldest = self.plans.values().map(|&(_, used)| used).min();
            self.plans.retain(|_, &mut (_, used)| Some(used) != oldest);
        }
        self.clock += 1;
        self.plans.insert(key, (executable, self.clock));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_the_plan_that_has_waited_longest() {
        let key = |n| (Device::reference(), Program { outputs: vec![n], ..Program::default() });
        let mut cache = Cache::default();
        for n in 0..=MAX_PLANS {
            cache.insert(key(n), Arc::new(Executable::Reference(Program::default())));
            assert!(cache.get(&key(0)).is_some());
        }
        assert_eq!(cache.plans.len(), MAX_PLANS);
        assert!(cache.get(&key(1)).is_none() && cache.get(&key(2)).is_some());
    }
}
