//! The transport over MPI.

use mpi::Threading;
use mpi::collective::{CommunicatorCollectives, Root, SystemOperation};
use mpi::environment::Universe;
use mpi::topology::{Communicator, SimpleCommunicator};

use super::link::Transport;
use crate::error::{Error, Result};

/// The most elements of one message. MPI counts them in a C int, and some MPIs count their bytes in one too.
const fn max_count<T>() -> usize {
    (1 << 30) / size_of::<T>()
}

/// The kernels' threads never call MPI, but an MPI that grants less than `Funneled` allows no threads at all.
fn check_threading(granted: Threading, threads: usize) -> Result<()> {
    if granted == Threading::Single && threads > 1 {
        return Err(Error::cluster(
            "this MPI allows no threads; use one that is built with them, or set RAYON_NUM_THREADS=1",
        ));
    }
    Ok(())
}

pub(super) struct Mpi {
    world: SimpleCommunicator,
    _universe: Universe,
}

impl Mpi {
    pub fn start() -> Result<Self> {
        // A cluster stays on the thread that joined it.
        let (universe, granted) = mpi::initialize_with_threading(Threading::Funneled)
            .ok_or_else(|| Error::cluster("MPI has been started already; a process can join only once"))?;
        check_threading(granted, rayon::current_num_threads())?;
        Ok(Self { world: universe.world(), _universe: universe })
    }
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    fn ranks(&self) -> usize {
        self.world.size() as usize
    }

    fn gather(&self, words: &[u64]) -> Vec<u64> {
        let mut all = vec![0; words.len() * self.ranks()];
        self.world.all_gather_into(words, &mut all[..]);
        all
    }

    fn broadcast(&self, root: usize, bytes: &mut [u8]) {
        bytes
            .chunks_mut(max_count::<u8>())
            .for_each(|part| self.world.process_at_rank(root as i32).broadcast_into(part));
    }

    fn sum(&self, terms: &[f32], sums: &mut [f32]) {
        for (terms, sums) in terms.chunks(max_count::<f32>()).zip(sums.chunks_mut(max_count::<f32>())) {
            self.world.all_reduce_into(terms, sums, SystemOperation::sum());
        }
    }

    fn abort(&self) -> ! {
        self.world.abort(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_of_a_message_fit_a_c_int() {
        assert!(i32::try_from(max_count::<f32>() * 4).is_ok());
        assert!(i32::try_from(max_count::<u8>()).is_ok());
    }

    #[test]
    fn threads_need_an_mpi_that_allows_them() {
        assert!(check_threading(Threading::Single, 2).is_err());
        assert!(check_threading(Threading::Single, 1).is_ok());
        assert!(check_threading(Threading::Funneled, 2).is_ok());
    }
}
