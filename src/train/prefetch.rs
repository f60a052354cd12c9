//! Fetches batches on other threads, and hands them out in order.
//!
//! The caller decides what each batch holds and draws, and deals the requests out to the workers in turn. So the threads
//! cannot change a batch, and the next one always comes from the next worker.

use std::any::Any;
use std::collections::VecDeque;
use std::iter::Fuse;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use super::Dataset;
use crate::error::{Error, Result};
use crate::tensor::Rng;

/// With two, a worker has its next request at hand when it finishes a batch.
const REQUESTS_PER_WORKER: usize = 2;

/// The arguments of [`Dataset::batch`].
pub(super) struct Request {
    pub examples: Vec<usize>,
    pub rng: Rng,
}

/// A dataset or a batch. Its type is erased, so that only `Batches::prefetched` needs to ask for `Send`.
type SharedData = dyn Any + Send + Sync;
type AnyBatch = Box<dyn Any + Send>;
type Fetch = Arc<dyn Fn(Request) -> Result<AnyBatch> + Send + Sync>;

/// A dataset that workers share.
pub(super) struct Shared<D: Dataset> {
    data: Arc<SharedData>,
    fetch: Fetch,
    typed_data: fn(&SharedData) -> &D,
    typed_batch: fn(AnyBatch) -> D::Batch,
}

impl<D: Dataset> Shared<D> {
    /// A worker calls `evaluate` on each batch.
    pub fn new(data: Arc<D>, evaluate: impl Fn(&D::Batch) -> Result<()> + Send + Sync + 'static) -> Self
    where
        D: Send + Sync + 'static,
        D::Batch: Send,
    {
        let for_workers = data.clone();
        let fetch = move |Request { examples, mut rng }| {
            let batch = for_workers.batch(&examples, &mut rng)?;
            evaluate(&batch)?;
            Ok(Box::new(batch) as AnyBatch)
        };
        Self {
            data,
            fetch: Arc::new(fetch),
            typed_data: |data| data.downcast_ref().expect("the dataset keeps its type"),
            typed_batch: |batch| *batch.downcast().expect("a batch keeps its type"),
        }
    }

    /// What it was made from.
    pub fn into_data(self) -> Arc<D>
    where
        D: Send + Sync + 'static,
    {
        self.data.downcast().expect("the dataset keeps its type")
    }

    pub fn data(&self) -> &D {
        (self.typed_data)(&*self.data)
    }

    /// The batch for each of `requests`. No thread starts before the first is asked for.
    pub fn prefetch<R>(&self, requests: R, workers: usize) -> Prefetch<R, D::Batch>
    where
        R: ExactSizeIterator<Item = Result<Request>>,
    {
        let workers = Workers {
            fetch: self.fetch.clone(),
            count: workers.min(requests.len()),
            started: Vec::new(),
            next: 0,
            is_stopped: Arc::default(),
        };
        Prefetch {
            requests: requests.fuse(),
            workers,
            pending: VecDeque::new(),
            typed_batch: self.typed_batch,
        }
    }
}

impl<D: Dataset> Clone for Shared<D> {
    fn clone(&self) -> Self {
        Self { data: self.data.clone(), fetch: self.fetch.clone(), ..*self }
    }
}

/// Batches `B` in the order of their requests.
pub(super) struct Prefetch<R, B> {
    requests: Fuse<R>,
    workers: Workers,
    /// For each request that has been taken, the worker that has it, or why none has.
    pending: VecDeque<Result<usize>>,
    typed_batch: fn(AnyBatch) -> B,
}

impl<R: Iterator<Item = Result<Request>>, B> Prefetch<R, B> {
    fn send_requests(&mut self) {
        while self.pending.len() < self.workers.count.saturating_mul(REQUESTS_PER_WORKER) {
            let Some(request) = self.requests.next() else { break };
            self.pending.push_back(request.and_then(|request| self.workers.send(request)));
        }
    }
}

impl<R: ExactSizeIterator<Item = Result<Request>>, B> Iterator for Prefetch<R, B> {
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        if self.workers.count == 0 {
            return Some(self.requests.next()?.and_then(&*self.workers.fetch).map(self.typed_batch));
        }
        self.send_requests();
        let batch = self.pending.pop_front()?.and_then(|worker| self.workers.receive(worker));
        self.send_requests();
        Some(batch.map(self.typed_batch))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.pending.len() + self.requests.len();
        (left, Some(left))
    }
}

struct Workers {
    fetch: Fetch,
    count: usize,
    started: Vec<Worker>,
    /// The one whose turn it is.
    next: usize,
    is_stopped: Arc<AtomicBool>,
}

struct Worker {
    requests: Sender<Request>,
    /// A batch, an error or a panic for each request. The lock only keeps the iterator `Sync`.
    outcomes: Mutex<Receiver<std::thread::Result<Result<AnyBatch>>>>,
}

impl Workers {
    /// Gives the number of the worker that takes it.
    fn send(&mut self, request: Request) -> Result<usize> {
        let worker = self.next;
        if worker == self.started.len() {
            let started = self.start()?;
            self.started.push(started);
        }
        self.started[worker].requests.send(request).expect("a worker runs until it is stopped");
        self.next = (worker + 1) % self.count;
        Ok(worker)
    }

    fn receive(&mut self, worker: usize) -> Result<AnyBatch> {
        let outcomes = self.started[worker].outcomes.get_mut().unwrap_or_else(PoisonError::into_inner);
        match outcomes.recv().expect("a worker answers each request") {
            Ok(batch) => batch,
            Err(panic) => resume_unwind(panic),
        }
    }

    /// Each worker is a rayon pool of one thread. So its kernels, and any parallel iterator in the dataset, stay on that
    /// thread: they take no helpers from the training step, and never wait for a pool in which the caller is waiting.
    fn start(&self) -> Result<Worker> {
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "batches".to_owned()).build();
        let pool =
            pool.map_err(|error| Error::custom(format_args!("cannot start a thread for batches: {error}")))?;
        let (requests, inbox) = channel();
        let (outbox, outcomes) = channel();
        let (fetch, is_stopped) = (self.fetch.clone(), self.is_stopped.clone());
        // The pool's thread outlives the pool, and ends with this job.
        pool.spawn(move || {
            for request in inbox.iter().take_while(|_| !is_stopped.load(Relaxed)) {
                // The receiver stays until this sender is gone.
                let _ = outbox.send(catch_unwind(AssertUnwindSafe(|| fetch(request))));
            }
            // First, so that no worker holds the dataset once the iterator is dropped.
            drop(fetch);
            drop(outbox);
        });
        Ok(Worker { requests, outcomes: Mutex::new(outcomes) })
    }
}

impl Drop for Workers {
    /// Waits for the batches that have been begun, and skips the others.
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        for Worker { requests, outcomes } in self.started.drain(..) {
            drop(requests);
            outcomes.into_inner().unwrap_or_else(PoisonError::into_inner).iter().for_each(drop);
        }
    }
}
