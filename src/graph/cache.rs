//! Plans, kept under the whole structure of their programs. The least recently used make way.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::expand::expand;
use crate::backend::{Device, Executable};
use crate::error::{Error, Result};
use crate::ir::Program;

const MAX_PLANS: usize = 256;
/// The plans may have this many instructions together, or if that is more, `LARGEST_PLANS` times those of the largest.
const INSTRUCTIONS: usize = 1 << 18;
/// So many can take turns, whatever their size.
const LARGEST_PLANS: usize = 8;
/// Leaves room to multiply any count by an element's size, or by a small factor, without overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 64;

type Key = (Device, Program);

static CACHE: LazyLock<Cache<Arc<Executable>>> = LazyLock::new(Cache::new);

pub(super) fn executable(device: Device, program: Program) -> Result<Arc<Executable>> {
    let key = (device, program);
    if let Some(executable) = CACHE.get(&key) {
        return Ok(executable);
    }
    let executable = Arc::new(compile(device, key.1.clone())?);
    CACHE.insert(key, executable.clone());
    Ok(executable)
}

pub(super) fn compile(device: Device, program: Program) -> Result<Executable> {
    let expanded = expand(device.rounded(program.verified("capture"))?, device.target());
    if let Some(instr) = expanded.instrs.iter().find(|instr| instr.len() > MAX_ELEMENTS) {
        return Err(Error::TooLarge { sizes: instr.shape.to_vec() });
    }
    device.prepare(expanded)
}

struct Cache<P>(Mutex<Plans<P>>);

struct Plans<P> {
    /// With the time of each plan's last use.
    by_key: FxHashMap<Key, (P, u64)>,
    clock: u64,
}

impl<P> Plans<P> {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn is_overfull(&self) -> bool {
        let sizes = || self.by_key.keys().map(|(_, program)| program.instrs.len());
        let room = INSTRUCTIONS.max(LARGEST_PLANS * sizes().max().unwrap_or(0));
        self.by_key.len() > MAX_PLANS || sizes().sum::<usize>() > room
    }
}

impl<P: Clone> Cache<P> {
    fn new() -> Self {
        Self(Mutex::new(Plans { by_key: FxHashMap::default(), clock: 0 }))
    }

    fn lock(&self) -> MutexGuard<'_, Plans<P>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, key: &Key) -> Option<P> {
        let mut plans = self.lock();
        let now = plans.tick();
        let (plan, used) = plans.by_key.get_mut(key)?;
        *used = now;
        Some(plan.clone())
    }

    fn insert(&self, key: Key, plan: P) {
        let mut plans = self.lock();
        let now = plans.tick();
        let mut evicted = Vec::from_iter(plans.by_key.insert(key, (plan, now)));
        while plans.is_overfull() {
            let oldest = plans.by_key.values().map(|&(_, used)| used).min();
            evicted.extend(
                plans.by_key.extract_if(|_, &mut (_, used)| Some(used) == oldest).map(|(_, entry)| entry),
            );
        }
        // Dropping a GPU's plan waits for its stream, which other threads must not do too.
        drop(plans);
        drop(evicted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{DType, Instr, Op};

    fn key(number: usize, instructions: usize) -> Key {
        let instr = Instr {
            op: Op::Iota,
            inputs: Default::default(),
            shape: Default::default(),
            dtype: DType::U32,
            slot: None,
            origin: Default::default(),
        };
        (
            Device::reference(),
            Program { instrs: vec![instr; instructions], outputs: vec![number], ..Program::default() },
        )
    }

    #[test]
    fn a_full_cache_drops_the_plan_that_has_waited_longest() {
        let cache = Cache::new();
        for number in 0..=MAX_PLANS {
            cache.insert(key(number, 0), ());
            assert!(cache.get(&key(0, 0)).is_some());
        }
        assert_eq!(cache.lock().by_key.len(), MAX_PLANS);
        assert!(cache.get(&key(1, 0)).is_none() && cache.get(&key(2, 0)).is_some());
    }

    #[test]
    fn large_plans_take_turns_but_do_not_pile_up() {
        let cache = Cache::new();
        (0..10).for_each(|number| cache.insert(key(number, INSTRUCTIONS / 4), ()));
        let kept: Vec<usize> =
            (0..10).filter(|&number| cache.get(&key(number, INSTRUCTIONS / 4)).is_some()).collect();
        assert_eq!(kept, [2, 3, 4, 5, 6, 7, 8, 9]);
    }

    #[test]
    fn a_plan_is_dropped_after_the_lock_is_released() {
        #[derive(Clone)]
        struct Plan;
        static PLANS: LazyLock<Cache<Plan>> = LazyLock::new(Cache::new);
        impl Drop for Plan {
            fn drop(&mut self) {
                assert!(PLANS.0.try_lock().is_ok());
            }
        }
        // The same key twice, as when two threads compile at once, and then more than fit.
        [0].into_iter().chain(0..=MAX_PLANS).for_each(|number| PLANS.insert(key(number, 0), Plan));
    }
}
