//! Plans, kept under the whole structure of their programs. The least recently used make way.
//!
//! A plan that has been used once may never come again, as where each batch is augmented in its own way. Those get little
//! room, and the rest much more.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::expand::expand;
use super::for_loop::{hoisted, trimmed};
use crate::backend::{Device, Executable, PlanBytes};
use crate::error::{Error, Result};
use crate::ir::{Op, Program};

const MAX_PLANS: usize = 256;
const USED_ONCE: Limit = Limit { bytes: 16 << 20, largest_plans: 2 };
const REUSED: Limit = Limit { bytes: 128 << 20, largest_plans: 8 };
/// Leaves room to multiply any count by an element's size, or by a small factor, without overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 64;

type Key = (Device, Program);

/// Plans of one kind may take `bytes` together, or if that is more, `largest_plans` times what the largest does.
struct Limit {
    bytes: usize,
    /// So many can take turns, whatever their size.
    largest_plans: usize,
}

static CACHE: LazyLock<Cache<Arc<Executable>>> = LazyLock::new(Cache::new);

pub(super) fn executable(device: Device, program: Program) -> Result<Arc<Executable>> {
    let key = (device, program);
    if let Some(executable) = CACHE.get(&key) {
        return Ok(executable);
    }
    let executable = Arc::new(compile(device, key.1.clone())?);
    CACHE.insert(key, executable.clone(), executable.bytes());
    Ok(executable)
}

pub(super) fn compile(device: Device, program: Program) -> Result<Executable> {
    let mut program = program.verified("capture");
    if has_for_loops(&program) {
        program = trimmed(program).verified("trim");
    }
    device.prepare(for_device(device, program)?)
}

fn has_for_loops(program: &Program) -> bool {
    program.instrs.iter().any(|instr| matches!(instr.op, Op::ForLoop(_)))
}

/// In the device's precision and in the ops that it has kernels for, as are the bodies of its loops.
fn for_device(device: Device, mut program: Program) -> Result<Program> {
    for instr in &mut program.instrs {
        if let Op::ForLoop(for_loop) = &mut instr.op {
            let body = &mut Arc::make_mut(for_loop).body;
            *body = for_device(device, std::mem::take(body))?;
        }
    }
    let expanded = expand(device.rounded(program)?, device.target());
    if let Some(instr) = expanded.instrs.iter().find(|instr| instr.len() > MAX_ELEMENTS) {
        return Err(Error::too_large(instr.shape.to_vec()));
    }
    Ok(if has_for_loops(&expanded) { hoisted(expanded) } else { expanded })
}

struct Cache<P>(Mutex<Plans<P>>);

struct Entry<P> {
    plan: P,
    plan_bytes: usize,
    key_bytes: PlanBytes,
    last_used: u64,
    is_reused: bool,
}

impl<P> Entry<P> {
    fn bytes(&self) -> usize {
        self.plan_bytes + self.key_bytes.get()
    }
}

struct Plans<P> {
    by_key: FxHashMap<Key, Entry<P>>,
    /// The hashes of the latest keys that have made way. A plan that is compiled for one again counts as reused.
    evicted: VecDeque<u64>,
    clock: u64,
}

impl<P> Plans<P> {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// When the plan that has to make way was last used, if any has to.
    fn next_to_go(&self) -> Option<u64> {
        for (is_reused, limit) in [(false, USED_ONCE), (true, REUSED)] {
            let entries = || self.by_key.values().filter(|entry| entry.is_reused == is_reused);
            let largest = entries().map(Entry::bytes).max().unwrap_or(0);
            if entries().map(Entry::bytes).sum::<usize>() > limit.bytes.max(limit.largest_plans * largest) {
                return entries().map(|entry| entry.last_used).min();
            }
        }
        if self.by_key.len() > MAX_PLANS {
            self.by_key.values().map(|entry| entry.last_used).min()
        } else {
            None
        }
    }

    /// Returns the plans that have made way.
    fn make_room(&mut self) -> Vec<Entry<P>> {
        let mut entries = Vec::new();
        while let Some(last_used) = self.next_to_go() {
            for (key, entry) in self.by_key.extract_if(|_, entry| entry.last_used == last_used) {
                self.evicted.push_front(FxBuildHasher.hash_one(&key));
                entries.push(entry);
            }
        }
        self.evicted.truncate(MAX_PLANS);
        entries
    }
}

impl<P: Clone> Cache<P> {
    fn new() -> Self {
        Self(Mutex::new(Plans { by_key: FxHashMap::default(), evicted: VecDeque::new(), clock: 0 }))
    }

    fn lock(&self) -> MutexGuard<'_, Plans<P>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self, key: &Key) -> Option<P> {
        let mut plans = self.lock();
        let now = plans.tick();
        let entry = plans.by_key.get_mut(key)?;
        entry.last_used = now;
        entry.is_reused = true;
        Some(entry.plan.clone())
    }

    fn insert(&self, key: Key, plan: P, plan_bytes: usize) {
        let hash = FxBuildHasher.hash_one(&key);
        let key_bytes = PlanBytes::new(key.1.heap_bytes());
        let mut plans = self.lock();
        let last_used = plans.tick();
        let is_reused = plans.evicted.contains(&hash);
        let replaced = plans.by_key.insert(key, Entry { plan, plan_bytes, key_bytes, last_used, is_reused });
        let evicted = plans.make_room();
        // Dropping a GPU's plan waits for its stream, which other threads must not do too.
        drop(plans);
        drop((replaced, evicted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Key {
        (Device::reference(), Program { outputs: vec![number], ..Program::default() })
    }

    /// Uses each plan in turn, and counts those that had to be compiled.
    fn misses(cache: &Cache<()>, numbers: std::ops::Range<usize>, bytes: usize) -> usize {
        let mut misses = 0;
        for number in numbers {
            if cache.get(&key(number)).is_none() {
                cache.insert(key(number), (), bytes);
                misses += 1;
            }
        }
        misses
    }

    #[test]
    fn a_full_cache_drops_the_plan_that_has_waited_longest() {
        let cache = Cache::new();
        for number in 0..=MAX_PLANS {
            cache.insert(key(number), (), 0);
            assert!(cache.get(&key(0)).is_some());
        }
        assert_eq!(cache.lock().by_key.len(), MAX_PLANS);
        assert!(cache.get(&key(1)).is_none() && cache.get(&key(2)).is_some());
    }

    #[test]
    fn large_plans_take_turns_but_do_not_pile_up() {
        let cache = Cache::new();
        for number in 0..10 {
            assert_eq!([(); 2].map(|()| misses(&cache, number..number + 1, REUSED.bytes)), [1, 0]);
        }
        cache.insert(key(10), (), 0);
        let kept: Vec<usize> = (0..10).filter(|&number| cache.get(&key(number)).is_some()).collect();
        assert_eq!(kept, [2, 3, 4, 5, 6, 7, 8, 9]);
    }

    #[test]
    fn plans_that_come_again_are_compiled_at_most_twice_and_outlast_those_that_do_not() {
        const BYTES: usize = 2_000_000;
        let cache = Cache::new();
        assert_eq!(misses(&cache, 0..50, BYTES), 50);
        misses(&cache, 0..50, BYTES);
        assert_eq!(misses(&cache, 50..1000, BYTES), 950);
        assert_eq!(cache.lock().by_key.len(), 50 + USED_ONCE.bytes / BYTES);
        assert_eq!(misses(&cache, 0..50, BYTES), 0);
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
        [0].into_iter().chain(0..=MAX_PLANS).for_each(|number| PLANS.insert(key(number), Plan, 0));
    }
}
