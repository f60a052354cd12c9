//! Estimates how long work would take on more threads, from the times that its tasks have taken.
//!
//! Each round of tasks is dealt out again as the team would deal it, and whatever lies between rounds stays on one thread.
//! Tasks are taken to be no slower in company, so memory bandwidth and shared caches are left out.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

pub(super) const THREADS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
/// For helpers to learn of a round, and for their leader to learn that they are done.
const HANDOVER: Duration = Duration::from_micros(1);

/// A time for each of `THREADS`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scaling([Duration; THREADS.len()]);

impl Scaling {
    /// Whoever is free takes the next task: the leader from the front, and the helpers from the back.
    pub fn of_round(nanoseconds: &[u64]) -> Self {
        Self(THREADS.map(|threads| {
            let mut left = nanoseconds.iter();
            let mut free: BinaryHeap<_> =
                (0..threads.min(left.len())).map(|thread| Reverse((0, thread))).collect();
            let mut end = 0;
            while let Some(mut next) = free.peek_mut() {
                let Reverse((time, thread)) = &mut *next;
                let Some(task) = (if *thread == 0 { left.next() } else { left.next_back() }) else { break };
                *time += task;
                end = end.max(*time);
            }
            Duration::from_nanos(end) + if threads > 1 { HANDOVER } else { Duration::ZERO }
        }))
    }

    pub fn add(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }

    /// Over one thread, for these rounds with `serial` work between them.
    pub fn speedups(self, serial: Duration) -> impl Iterator<Item = (usize, f64)> {
        let speedup = move |time: Duration| {
            if time.is_zero() { 1.0 } else { (serial + self.0[0]).div_duration_f64(serial + time) }
        };
        THREADS.into_iter().zip(self.0.map(speedup)).skip(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_amdahls_law_and_the_longest_task() {
        const SECOND: u64 = 1_000_000_000;
        let speedups = |tasks: &[u64], serial: u64| -> Vec<f64> {
            let all = Scaling::of_round(tasks).speedups(Duration::from_secs(serial));
            all.map(|(_, speedup)| (speedup * 100.0).round() / 100.0).collect()
        };
        assert_eq!(speedups(&[SECOND; 16], 0), [2.0, 4.0, 8.0, 16.0, 16.0, 16.0]);
        assert_eq!(speedups(&[SECOND; 16], 4), [1.67, 2.5, 3.33, 4.0, 4.0, 4.0]);
        assert_eq!(speedups(&[3 * SECOND, SECOND, SECOND, SECOND], 0), [2.0; 6]);
    }
}
