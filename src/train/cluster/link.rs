//! How ranks keep in step. Each exchange opens with every rank naming its call, and so does leaving. So a rank that
//! has gone, or is elsewhere in its program, is an error on the others, where MPI alone would wait for ever.

#![cfg_attr(not(feature = "mpi"), allow(dead_code, reason = "there is no other transport"))]

use std::cell::Cell;
use std::time::Duration;

use crate::error::{Error, Result};

pub(super) trait Transport {
    fn rank(&self) -> usize;

    fn ranks(&self) -> usize;

    /// The words of all ranks, in their order.
    fn gather(&self, words: &[u64]) -> Vec<u64>;

    /// `bytes` are equally long on all ranks.
    fn broadcast(&self, root: usize, bytes: &mut [u8]);

    fn sum(&self, terms: &[f32], sums: &mut [f32]);

    /// Ends every rank's process.
    fn abort(&self) -> !;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Leave,
    Broadcast,
    Average,
    Mean,
    Any,
    RequireSame,
    CompareWeights,
}

pub(super) struct Link {
    pub transport: Box<dyn Transport>,
    /// Why no more can be exchanged, once all ranks know that.
    ended: Cell<Option<(usize, bool)>>,
    /// It is dropped after the transport, whose end all ranks reach together.
    pause: Pause,
}

/// `mpirun` kills all ranks once one has exited with an error. So a rank that fails only because another has left waits for
/// that one to say why.
struct Pause(Duration);

const TIME_TO_EXPLAIN: Duration = Duration::from_secs(5);

impl Drop for Pause {
    fn drop(&mut self) {
        std::thread::sleep(self.0);
    }
}

impl Link {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, ended: Cell::new(None), pause: Pause(Duration::ZERO) }
    }

    /// Runs `rest` on the two words of each rank, if all are in this call. It must not fail on some ranks alone:
    /// whatever can, goes through `on_all_ranks` or `or_abort`.
    pub fn exchange<R>(
        &self,
        call: Call,
        words: [u64; 2],
        rest: impl FnOnce(&[[u64; 2]]) -> Result<R>,
    ) -> Result<R> {
        if self.ended.get().is_none() {
            let all = self.transport.gather(&[call as u64, words[0], words[1]]);
            let all = all.as_chunks::<3>().0;
            let Some(other) = all.iter().position(|theirs| theirs[0] != call as u64) else {
                return rest(&all.iter().map(|&[_, a, b]| [a, b]).collect::<Vec<_>>());
            };
            let gone = all.iter().position(|theirs| theirs[0] == Call::Leave as u64);
            self.ended.set(Some((gone.unwrap_or(other), gone.is_some())));
        }
        Err(Error::cluster(match self.ended.get() {
            Some((rank, false)) => {
                format!("rank {rank} is in another call; all ranks must make the same ones, in order")
            }
            gone => {
                format!("rank {} has left the job; if it failed, it says why", gone.unwrap_or_default().0)
            }
        }))
    }

    /// Fails unless all ranks have this `text`. `explain` is given that of rank 0, another, and the rank of that.
    pub fn require_same(
        &self,
        call: Call,
        text: &str,
        explain: impl FnOnce(&str, &str, usize) -> String,
    ) -> Result<()> {
        self.exchange(call, [text.len() as u64, crc32fast::hash(text.as_bytes()).into()], |all| {
            let Some(other) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
            let [first, theirs] =
                [0, other].map(|root| self.bytes_of(root, all[root][0] as usize, || text.into()));
            Err(Error::cluster(explain(
                &String::from_utf8_lossy(&first),
                &String::from_utf8_lossy(&theirs),
                other,
            )))
        })
    }

    /// Within an exchange: if `result` is an error on any rank, as when memory runs out, it is one on all.
    pub fn on_all_ranks<R>(&self, result: Result<R>) -> Result<R> {
        let failures = self.transport.gather(&[result.is_err().into()]);
        match failures.iter().position(|&has_failed| has_failed == 1) {
            Some(rank) if result.is_ok() => {
                Err(Error::cluster(format!("rank {rank} has failed, and says why")))
            }
            _ => result,
        }
    }

    /// In the middle of an exchange, the others cannot be told.
    pub fn or_abort<R>(&self, result: Result<R>) -> R {
        result.unwrap_or_else(|error| {
            eprintln!("error: rank {}: {error}", self.transport.rank());
            self.transport.abort()
        })
    }

    /// The `len` bytes that `root` has. Only there is `own` called.
    pub fn bytes_of(&self, root: usize, len: usize, own: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
        let mut bytes = if self.transport.rank() == root { own() } else { vec![0; len] };
        assert_eq!(bytes.len(), len);
        self.transport.broadcast(root, &mut bytes);
        bytes
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.transport.abort();
        }
        if let Some((_, true)) = self.ended.get() {
            self.pause.0 = TIME_TO_EXPLAIN;
        }
        // Whether or not the others are leaving too, all then know that nothing follows.
        let _ = self.exchange(Call::Leave, [0; 2], |_| Ok(()));
    }
}
