//! Shares a kernel's tasks between the calling thread and helpers from rayon's pool.
//!
//! There is no barrier. The caller works through the tasks itself and waits only for those that a helper
//! has already begun, so a helper that is late, or never comes, stalls nothing.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::backend::profile;
use crate::backend::scaling::Scaling;

/// How long a helper stays without work. Waking one costs more than a small kernel takes.
const LINGER: Duration = Duration::from_millis(2);
/// How long a helper stays at most, so that other jobs in rayon's pool get their turn. The leader asks again.
const STAY: Duration = Duration::from_millis(20);
/// How long a waiting thread spins before it offers its core to others.
const SPIN: Duration = Duration::from_micros(100);

/// It takes a task, and the number of the thread that works on it.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Default)]
#[repr(align(64))]
struct Team {
    /// The tasks that nobody has claimed: the first in the low half, the end in the high half.
    unclaimed: AtomicU64,
    /// Points to a `Job` that lives while any task is unclaimed or unfinished.
    job: AtomicPtr<()>,
    finished_by_helpers: AtomicUsize,
    helpers: AtomicUsize,
    /// The numbers that helpers have given back. The leader's is 0.
    free_numbers: Mutex<Vec<usize>>,
    numbers_made: AtomicUsize,
    panicked: AtomicBool,
}

thread_local! {
    static TEAM: Arc<Team> = Arc::default();
    static ROLE: Cell<Role> = const { Cell::new(Role::Idle) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Idle,
    Leading,
    Helping,
}

/// A guess at the task that this thread will get after `task`, for prefetching.
pub(super) fn likely_next(task: usize, tasks: usize) -> Option<usize> {
    if ROLE.get() == Role::Helping {
        task.checked_sub(1)
    } else {
        Some(task + 1).filter(|&next| next < tasks)
    }
}

/// Calls `job` on each of `0..tasks`, in any order and on any thread, and returns when all are done.
///
/// Inside another job it runs on this thread alone, since the team is busy.
pub(super) fn for_each(tasks: usize, job: impl Fn(usize) + Sync) {
    for_each_with_slot(tasks, |task, _| job(task));
}

/// The same, with a slot for each task that no other has at that time. Slots are below `tasks` and `threads()`.
pub(super) fn for_each_with_slot(tasks: usize, job: impl Fn(usize, usize) + Sync) {
    if tasks > 1 && ROLE.get() == Role::Idle && profile::is_recording() {
        timed(tasks, &job);
    } else {
        share_out(tasks, job);
    }
}

/// Tells the profile how long each task has taken.
fn timed(tasks: usize, job: Job) {
    let started = Instant::now();
    let nanoseconds: Vec<AtomicU64> = (0..tasks).map(|_| AtomicU64::new(0)).collect();
    // On one thread too, so that the tasks which a task shares out are not counted again.
    let job = |task: usize, slot: usize| {
        let role = ROLE.get();
        ROLE.set(if role == Role::Idle { Role::Leading } else { role });
        let started = Instant::now();
        job(task, slot);
        nanoseconds[task].store(started.elapsed().as_nanos() as u64, Relaxed);
        ROLE.set(role);
    };
    share_out(tasks, job);
    let times: Vec<u64> = nanoseconds.into_iter().map(AtomicU64::into_inner).collect();
    let round = Scaling::of_round(&times);
    profile::note_round(round, started.elapsed());
}

fn share_out(tasks: usize, job: impl Fn(usize, usize) + Sync) {
    let threads = if tasks > 1 && ROLE.get() == Role::Idle { threads() } else { 1 };
    // A thread's own number keeps its slot's memory in its cache, but with few tasks it may be too high.
    let with_slot = |task: usize, thread: usize| job(task, if tasks < threads { task } else { thread });
    match u32::try_from(tasks) {
        Ok(count) if threads > 1 => TEAM.with(|team| team.lead(count, threads.min(tasks) - 1, &with_slot)),
        _ => (0..tasks).for_each(|task| job(task, 0)),
    }
}

/// How many can work on this thread's jobs. It never changes, since a thread stays in its pool.
pub(super) fn threads() -> usize {
    rayon::current_num_threads()
}

impl Team {
    fn lead(self: &Arc<Self>, tasks: u32, helpers: usize, job: Job) {
        ROLE.set(Role::Leading);
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.finished_by_helpers.store(0, Relaxed);
        self.unclaimed.store(u64::from(tasks) << 32, Release);
        self.recruit(helpers);
        let mut left = tasks as usize;
        while let Some(task) = self.claim(true) {
            self.work(job, task, 0);
            left -= 1;
            self.recruit(helpers);
        }
        wait_until(Duration::MAX, || self.finished_by_helpers.load(Acquire) == left);
        ROLE.set(Role::Idle);
        assert!(!self.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    fn recruit(self: &Arc<Self>, helpers: usize) {
        while self.helpers.load(Acquire) < helpers {
            self.helpers.fetch_add(1, Relaxed);
            let free = self.free_numbers.lock().unwrap_or_else(PoisonError::into_inner).pop();
            let number = free.unwrap_or_else(|| self.numbers_made.fetch_add(1, Relaxed) + 1);
            let team = self.clone();
            rayon::spawn(move || team.help(number));
        }
    }

    fn help(&self, number: usize) {
        let has_work = || Self::is_open(self.unclaimed.load(Relaxed));
        let earlier_role = ROLE.replace(Role::Helping);
        let arrived = Instant::now();
        while arrived.elapsed() < STAY && wait_until(LINGER, has_work) {
            while let Some(task) = self.claim(false) {
                // SAFETY: the leader stored the job before it opened the range that this task came from,
                // and does not leave `lead` until the task is counted as finished.
                self.work(unsafe { *self.job.load(Relaxed).cast::<Job>() }, task, number);
                self.finished_by_helpers.fetch_add(1, Release);
            }
        }
        ROLE.set(earlier_role);
        // Before it is counted out, so that there are never more numbers than the most helpers at once.
        self.free_numbers.lock().unwrap_or_else(PoisonError::into_inner).push(number);
        self.helpers.fetch_sub(1, Release);
    }

    /// A panic must not unwind past the job while other threads are in it.
    fn work(&self, job: Job, task: usize, thread: usize) {
        if catch_unwind(AssertUnwindSafe(|| job(task, thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn is_open(range: u64) -> bool {
        (range as u32) < (range >> 32) as u32
    }

    /// The leader starts at the front and helpers at the back, so that from one kernel to the next a
    /// thread mostly meets the rows that are already in its cache.
    fn claim(&self, front: bool) -> Option<usize> {
        let shrink = |range| Self::is_open(range).then(|| if front { range + 1 } else { range - (1 << 32) });
        let range = self.unclaimed.fetch_update(AcqRel, Relaxed, shrink).ok()?;
        Some(if front { range as u32 } else { (range >> 32) as u32 - 1 } as usize)
    }
}

/// Whether `ready` came true within `limit`.
fn wait_until(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > limit => return false,
            waited if waited > SPIN => std::thread::yield_now(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> rayon::ThreadPool {
        rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap()
    }

    #[test]
    fn every_task_runs_once() {
        pool().install(|| {
            for tasks in 0..200 {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                for_each(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{tasks} tasks");
            }
        });
    }

    #[test]
    fn a_task_may_share_out_tasks_of_its_own() {
        let runs: Vec<_> = (0..20 * 30).map(|_| AtomicUsize::new(0)).collect();
        pool().install(|| {
            for_each(20, |outer| for_each(30, |inner| _ = runs[outer * 30 + inner].fetch_add(1, Relaxed)));
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn no_two_running_tasks_share_a_slot() {
        pool().install(|| {
            for tasks in (0..40).cycle().take(400) {
                let is_taken: Vec<_> = (0..tasks.min(threads())).map(|_| AtomicBool::new(false)).collect();
                for_each_with_slot(tasks, |_, slot| {
                    assert!(!is_taken[slot].swap(true, Acquire));
                    std::thread::yield_now();
                    is_taken[slot].store(false, Release);
                });
            }
        });
    }

    #[test]
    fn the_caller_finishes_alone_when_no_helper_comes() {
        let pool = pool();
        let released = AtomicBool::new(false);
        let total = AtomicUsize::new(0);
        pool.broadcast(|thread| {
            if thread.index() == 0 {
                for_each(100, |task| _ = total.fetch_add(task, Relaxed));
                released.store(true, Release);
            }
            wait_until(Duration::MAX, || released.load(Acquire));
        });
        assert_eq!(total.into_inner(), 4950);
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller() {
        pool().install(|| assert!(catch_unwind(|| for_each(8, |task| assert_ne!(task, 7))).is_err()));
    }
}
