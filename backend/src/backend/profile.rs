//! Measurements of what evaluation does, for users to switch on.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::time::{Duration, Instant};

use super::scaling::Scaling;
use super::{plan_bytes, storage};

thread_local! {
    /// The recordings in progress on this thread, outermost first.
    static RECORDINGS: RefCell<Vec<Profile>> = const { RefCell::new(Vec::new()) };
}

/// What the evaluations of one thread did. It prints as a table, to which `{:#}` adds the estimated speed-ups,
/// or each launch of a dry run.
///
/// ```
/// # use shapewise::{Profile, prelude::*};
/// let x = Tensor::<shape![64, 64]>::ones();
/// let (result, profile) = Profile::record(|| x.matmul(&x).eval());
/// assert_eq!(profile.kernels()[0].calls, 1);
/// println!("{profile}");
/// # result.unwrap();
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// How many graphs were not in the plan cache.
    pub plans_compiled: usize,
    /// How often memory for tensors was asked of the system.
    pub allocations: usize,
    /// The most bytes that the whole process held at once in tensors and in arenas, which have the kernels'
    /// intermediate values and each thread's scratch memory.
    pub peak_bytes: usize,
    /// About the most bytes that the whole process held at once in compiled plans, beside `peak_bytes`. They are the
    /// host's, on any device.
    pub plan_bytes: usize,
    kernels: BTreeMap<(String, Option<&'static str>), KernelProfile>,
    launches: Vec<KernelProfile>,
    /// The time of the whole recording, and the part of it that threads could share or that the profile itself took.
    elapsed: Duration,
    not_serial: Duration,
    rounds: Scaling,
}

/// The totals of all calls of one kernel at one size.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KernelProfile {
    /// Its ops and sizes.
    pub name: String,
    /// The lines that built it, in order. A gradient has the line of its forward op, and a fused loop that of its
    /// first result.
    pub sites: Vec<&'static Location<'static>>,
    /// The library of a GPU's vendor that it was handed to, such as `cuBLASLt`.
    pub library: Option<&'static str>,
    /// How often it ran.
    pub calls: usize,
    /// Wall-clock time.
    pub time: Duration,
    /// Arithmetic operations, with a function such as `exp` counted as one.
    pub flops: f64,
    /// Bytes of operands and results, each counted once a call.
    pub bytes: f64,
}

impl Profile {
    /// Runs `work`, and records whatever it evaluates on this thread.
    pub fn record<R>(work: impl FnOnce() -> R) -> (R, Self) {
        struct Recording;
        impl Drop for Recording {
            fn drop(&mut self) {
                RECORDINGS.with_borrow_mut(Vec::pop);
            }
        }
        let plan_bytes = plan_bytes::live();
        let peak_bytes = storage::live_bytes();
        RECORDINGS.with_borrow_mut(|all| all.push(Self { peak_bytes, plan_bytes, ..Self::default() }));
        let _recording = Recording;
        let started = Instant::now();
        let result = work();
        let elapsed = started.elapsed();
        let profile =
            RECORDINGS.with_borrow_mut(|all| all.last_mut().map(std::mem::take).unwrap_or_default());
        (result, Self { elapsed, ..profile })
    }

    /// For 2, 4 and so on up to 64 threads, an estimate of how many times faster than one thread they would do the work.
    ///
    /// It deals out the measured times of the CPU's tasks again, and leaves all else that `work` did on one thread.
    /// It knows nothing of memory bandwidth, or of threads that share a core, so a real machine gains less.
    /// Matrix-vector products are cut by the threads at hand, so it says nothing of decoding.
    pub fn estimated_speedups(&self) -> Vec<(usize, f64)> {
        self.rounds.speedups(self.elapsed.saturating_sub(self.not_serial)).collect()
    }

    /// What a [dry run](crate::backend::Device::dry) would have launched, in order. The times are estimates, here and in its kernels.
    pub fn estimated_launches(&self) -> &[KernelProfile] {
        &self.launches
    }

    /// The kernels that ran, the one with the most time first.
    pub fn kernels(&self) -> Vec<&KernelProfile> {
        let mut kernels: Vec<_> = self.kernels.values().collect();
        kernels.sort_by_key(|kernel| Reverse(kernel.time));
        kernels
    }
}

impl Profile {
    fn write_launches(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            writeln!(f, "{:>10} {:>10} {:>10}  launch", "us", "MB", "GFLOP")?;
            for KernelProfile { name, library, time, flops, bytes, .. } in &self.launches {
                let [us, mb, gflop] = [time.as_secs_f64() * 1e6, bytes / 1e6, flops / 1e9];
                writeln!(f, "{us:>10.1} {mb:>10.3} {gflop:>10.3}  {name}{}", on(*library))?;
            }
        }
        writeln!(f, "a dry run of {} launches: all times are estimates", self.launches.len())
    }
}

fn on(library: Option<&str>) -> String {
    library.map(|library| format!(", on {library}")).unwrap_or_default()
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: f64 = self.kernels.values().map(|kernel| kernel.time).sum::<Duration>().as_secs_f64();
        writeln!(f, "{:>10} {:>6} {:>7} {:>8} {:>7}  kernel", "ms", "share", "calls", "GFLOP/s", "GB/s")?;
        for KernelProfile { name, sites, library, calls, time, flops, bytes } in self.kernels() {
            let seconds = time.as_secs_f64();
            let ms = seconds * 1e3;
            let share = seconds / total * 100.0;
            let gflops = flops / seconds / 1e9;
            let gb = bytes / seconds / 1e9;
            let library = on(*library);
            let sites = short_list(sites);
            writeln!(
                f,
                "{ms:>10.3} {share:>5.1}% {calls:>7} {gflops:>8.1} {gb:>7.1}  {name}{library}{sites}"
            )?;
        }
        if !self.launches.is_empty() {
            self.write_launches(f)?;
        } else if f.alternate() {
            let speedups = self
                .estimated_speedups()
                .into_iter()
                .map(|(threads, times)| format!("{times:.2} on {threads}"));
            writeln!(f, "estimated speed-up: {} threads", speedups.collect::<Vec<_>>().join(", "))?;
        }
        let Self { plans_compiled, allocations, .. } = self;
        write!(
            f,
            "{:.3} ms in kernels, {plans_compiled} plans compiled, {allocations} allocations, ",
            total * 1e3
        )?;
        let [peak, plans] = [self.peak_bytes, self.plan_bytes].map(|bytes| bytes as f64 / 1e6);
        write!(f, "peak memory {peak:.1} MB in tensors and {plans:.1} MB in plans")
    }
}

fn short_list(sites: &[&Location]) -> String {
    match sites {
        [] => String::new(),
        [only] => format!(", at {}:{}", only.file(), only.line()),
        [first, others @ ..] => format!("{} and {} more", short_list(&[first]), others.len()),
    }
}

pub fn is_recording() -> bool {
    RECORDINGS.with_borrow(|all| !all.is_empty())
}

pub(crate) fn note(update: impl Fn(&mut Profile)) {
    RECORDINGS.with_borrow_mut(|all| all.iter_mut().for_each(update));
}

/// For a round of tasks that has taken `time` here.
pub(super) fn note_round(round: Scaling, time: Duration) {
    note(|profile| {
        profile.rounds.add(round);
        profile.not_serial += time;
    });
}

/// Runs bookkeeping that no estimate is to count.
pub(super) fn unclocked(work: impl FnOnce()) {
    let started = Instant::now();
    work();
    let time = started.elapsed();
    note(|profile| profile.not_serial += time);
}

pub(super) fn note_launch(launch: &KernelProfile) {
    note_kernel(launch);
    note(|profile| profile.launches.push(launch.clone()));
}

pub(super) fn note_kernel(call: &KernelProfile) {
    note(|profile| {
        let total = profile.kernels.entry((call.name.clone(), call.library)).or_default();
        total.name.clone_from(&call.name);
        total.library = call.library;
        for site in &call.sites {
            if let Err(place) = total.sites.binary_search(site) {
                total.sites.insert(place, site);
            }
        }
        total.calls += call.calls;
        total.time += call.time;
        total.flops += call.flops;
        total.bytes += call.bytes;
    });
}
